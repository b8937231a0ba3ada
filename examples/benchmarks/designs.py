"""Exact inference on nets beside fastgps, and how often intervals for the average cover."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import harness
import numpy as np
import qmcpy
import torch

from gpytorch_dignet import DigitalNetGPRegressor

SIZES = [(10, 2), (10, 12), (13, 6), (16, 2), (16, 12), (20, 2)]
QUERIES = 1000


def wave(x: np.ndarray) -> np.ndarray:
    """Genz's oscillatory function, whose integral is the real part of a product."""
    return np.cos(1 + x @ slopes(x.shape[1]))


def peak(x: np.ndarray) -> np.ndarray:
    """Genz's continuous function."""
    return np.exp(-abs(x - 0.4) @ slopes(x.shape[1]))


def slopes(d: int) -> np.ndarray:
    return 4 / np.arange(1, d + 1)


INTEGRALS: dict[Callable, Callable] = {
    wave: lambda a: (np.exp(1j) * np.prod((np.exp(1j * a) - 1) / (1j * a))).real,
    peak: lambda a: np.prod((2 - np.exp(-0.4 * a) - np.exp(-0.6 * a)) / a),
}


def queries(digits: int, d: int) -> tuple[np.ndarray, int]:
    """The test points, and how many of them fastgps gets and both methods are scored on."""
    count = min(max((1 << 23 - digits) // d, 16), QUERIES)
    return np.random.default_rng(0).random((QUERIES, d)), count


def ours(digits: int, d: int) -> Iterator[harness.Record]:
    test_x, count = queries(digits, d)
    for n in (64, 1 << digits):  # the first is a warm-up
        x = qmcpy.DigitalNetB2(d, seed=7)(n)
        y, start = wave(x), time.perf_counter()
        model = DigitalNetGPRegressor(progress=False).fit(x, y)
        fitted = time.perf_counter()
        errors = model.predict(test_x, return_std=True)[0] - wave(test_x)
    seconds = time.perf_counter() - fitted
    yield {"fit": fitted - start, "predict": seconds, "RMSE": float(errors[:count].std())}


def theirs(digits: int, d: int) -> Iterator[harness.Record]:
    """On large nets, the time for a few points is scaled up, as it is linear in them."""
    import fastgps

    torch.set_default_dtype(torch.float64)
    test_x, count = queries(digits, d)
    for n in (64, 1 << digits):
        kernel, net = qmcpy.KernelDigShiftInvar(d, torchify=True), qmcpy.DigitalNetB2(d, seed=7)
        model = fastgps.FastGPDigitalNetB2(kernel, net)
        y, start = torch.tensor(wave(model.get_x_next(n).numpy())), time.perf_counter()
        model.add_y_next(y)
        model.fit(verbose=0)
        fitted = time.perf_counter()
        parts = torch.tensor(test_x[:count]).split(count // 4)
        means = [(model.post_mean(part), model.post_var(part))[0] for part in parts]
    seconds = (time.perf_counter() - fitted) * QUERIES / count
    errors = torch.cat(means).numpy() - wave(test_x[:count])
    yield {"fit": fitted - start, "predict": seconds, "RMSE": float(errors.std())}


def coverage() -> Iterator[harness.Record]:
    for function, integral in INTEGRALS.items():
        for digits, d in (8, 2), (10, 3), (12, 6):
            nets = (qmcpy.DigitalNetB2(d, seed=seed)(1 << digits) for seed in range(100))
            mean, std = np.transpose(
                [DigitalNetGPRegressor().fit(x, function(x)).average() for x in nets]
            )
            errors = mean - integral(slopes(d))
            share, width = (
                np.mean(abs(errors) < 1.96 * std),
                np.median(std) / np.sqrt(np.mean(errors**2)),
            )
            yield {"row": (function.__name__, f"2^{digits}", d, f"{share:.0%}", f"{width:.1f}")}


def main() -> None:
    out, rows = harness.parser(__doc__, data=False).parse_args().out, []
    for digits, d in SIZES:
        a, b = (
            harness.run(out, f"{f.__name__} {digits} {d}", f, digits, d)[0] for f in (ours, theirs)
        )
        speeds = (f"{a[key]:.3f} s, {b[key] / a[key]:.0f}x" for key in ("fit", "predict"))
        rows.append(
            (
                f"2^{digits}",
                d,
                *speeds,
                f"{a['RMSE']:.1e}",
                f"{b['RMSE']:.1e}",
                f"{a['peak GB']:.2f}",
            )
        )
    harness.write_table(
        out / "designs.md", ("n", "d", "fit", "predict", "RMSE", "RMSE of fastgps", "peak GB"), rows
    )
    header = "function", "n", "d", "95% intervals cover", "standard deviation over error"
    harness.write_table(
        out / "cubature.md", header, [r["row"] for r in harness.run(out, "cubature", coverage)]
    )


if __name__ == "__main__":
    main()
