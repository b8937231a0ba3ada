"""The transform beside fht-cpu, and one training step beside GPyTorch's grid KISS-GP."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import fht_cpu
import gpytorch
import harness
import peers
import torch

from gpytorch_dignet import DigitalNetInterpolationKernel, fwht


def transforms() -> Iterator[tuple[str, ...]]:
    """Both write a new array. Ours also scales it, and returns a tensor."""
    for digits in range(10, 23, 2):
        row = [f"2^{digits}"]
        for count, dtype in (1, torch.float32), (16, torch.float32), (16, torch.float64):
            x = torch.randn(count, 1 << digits, dtype=dtype).squeeze(0)
            theirs = functools.partial(
                fht_cpu.fht, x.numpy(), inplace=False, num_threads=torch.get_num_threads()
            )
            repeats = min(max((1 << 26) // x.numel(), 4), 2000)
            ours, peer = (
                harness.best_time(f, repeats) for f in (functools.partial(fwht, x), theirs)
            )
            row.append(f"{ours * 1e6:,.1f} µs, {peer / ours:.2f}x")
        yield tuple(row)


def step(folder: Path, grid: bool) -> Iterator[harness.Record]:
    """At GPyTorch's initial noise, and at a trained one."""
    x, y, x_test, _ = harness.load(folder, "heaton_satellite")
    x, y = peers.standardise(x, x_test)[0], torch.tensor((y - y.mean()) / y.std())
    kernel = (
        peers.grid_kernel(2)
        if grid
        else gpytorch.kernels.ScaleKernel(DigitalNetInterpolationKernel.from_data(x, y))
    )
    model = peers.ExactModel(x, y, kernel)
    for noise in (0.69, 0.01):
        model.likelihood.noise = noise
        with gpytorch.settings.max_preconditioner_size(0):
            yield {"noise": noise, "seconds": harness.best_time(lambda: model.loss().backward(), 2)}


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    ours, theirs = (
        harness.run(args.out, f"step {grid}", step, args.data, grid) for grid in (False, True)
    )
    rows = [
        (
            a["noise"],
            *(f"{r['seconds']:.2f} s, {r['peak GB']:.2f} GB" for r in (a, b)),
            f"{b['seconds'] / a['seconds']:.1f}x",
        )
        for a, b in zip(ours, theirs, strict=True)
    ]
    harness.write_table(args.out / "step.md", ("noise", "dignet", "grid KISS-GP", "speed"), rows)
    # Last, because a new process starts from the peak memory of its parent.
    header = "length", "one float32 vector", "16 float32 vectors", "16 float64 vectors"
    harness.write_table(args.out / "fwht.md", header, list(transforms()))


if __name__ == "__main__":
    main()
