"""The transform beside fht-cpu, a product beside a copy, and a step beside grid KISS-GP."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import fht_cpu
import gpytorch
import harness
import peers
import torch

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel, fwht
from gpytorch_dignet.solver.covariance import NetCovariance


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


def bandwidth() -> Iterator[tuple[object, ...]]:
    """One product with 16 columns. Each corner of W reads a cache line twice and writes it once."""
    source, target = torch.ones(2, 1 << 27)
    copying = 2 * source.nbytes / harness.best_time(lambda: target.copy_(source), 5)
    for d, digits in (2, 12), (2, 18), (10, 16):
        x, values = torch.rand(1 << 20, d), torch.randn(1 << 20, 16)
        base = DigitalShiftInvariantKernel(d, "learned")
        kernel = DigitalNetInterpolationKernel(base, net_size=1 << digits, num_nets=16)
        layout = kernel.geometry.layout
        prior = NetCovariance(layout, kernel.geometry.input_map(x), kernel.spectrum().detach())
        seconds = harness.best_time(functools.partial(prior.matmul, values), 4)
        rate = 3 * 64 * len(x) * layout.num_corners.sum() / seconds
        yield d, f"2^{digits}", f"{seconds:.2f}", f"{rate / 1e9:.0f}", f"{rate / copying:.1f}x"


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
    header = "d", "largest net", "seconds", "GB/s", "against a copy in main memory"
    harness.write_table(args.out / "bandwidth.md", header, list(bandwidth()))


if __name__ == "__main__":
    main()
