"""Time to accuracy of the default regressor, beside other scalable GPs and LightGBM."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import peers
import torch
from gpytorch.kernels import ScaleKernel
from scipy.stats import norm

from gpytorch_dignet import DigitalNetGPRegressor, DigitalNetInterpolationKernel

TABLES = [
    "protein",
    "kin40k",
    "elevators",
    "pol",
    "bike",
    "keggdirected",
    "california",
    "nycflights",
]
SPATIAL = ["jacksboro", "heaton_satellite", "sound", "precip_jan2010"]
LARGE = ["britain_magnetic", "etopo5"]
SMALL = ["concrete", "energy", "airfoil"]
#: Scored in the data's own units, as its competition was.
RAW_UNITS = "heaton_satellite"


def regressor(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, seed: int) -> peers.Run:
    DigitalNetGPRegressor().fit(x[:500], y[:500])  # loads the compiled code
    start = time.perf_counter()
    model = DigitalNetGPRegressor(random_state=seed, progress=False).fit(x, y)
    prediction = model.predict(x_test, return_std=True)
    yield time.perf_counter() - start, prediction


def adam_loop(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: list[int]) -> peers.Run:
    inputs, targets, start = torch.tensor(x), torch.tensor(y).float(), time.perf_counter()
    kernel = ScaleKernel(DigitalNetInterpolationKernel.from_data(inputs, targets))
    planning = time.perf_counter() - start
    for seconds, prediction in peers.exact(
        peers.ExactModel(inputs, targets, kernel), torch.tensor(x_test), steps
    ):
        yield planning + seconds, prediction


def methods(name: str) -> dict[str, tuple]:
    """Each peer with its budgets in steps, or its option."""
    if name in SMALL:
        return {"exact Matern": (peers.exact_matern, [200]), "LightGBM": (peers.lightgbm,)}
    steps = [100, 400] if name in [TABLES[-1], *SPATIAL, *LARGE] else [100, 400, 1600]
    found: dict[str, tuple] = {"SVGP": (peers.svgp, steps)}
    if name not in LARGE:
        found["LightGBM"] = (peers.lightgbm,)
    if name in TABLES[:3]:
        found["SGPR"] = peers.sgpr, [20]
    if name in SPATIAL[:2]:
        found["grid KISS-GP"] = peers.grid_kiss, [5]
        found["GPBoost"] = peers.gpboost, 0.5 if name == RAW_UNITS else 1.5
    if name in LARGE:
        found["GPBoost, trained on patches"] = peers.gpboost, 1.5, 20_000
    if name in ("protein", RAW_UNITS):
        found["dignet, Adam loop"] = adam_loop, [20] if name == "protein" else [40, 100]
    return found


def evaluate(folder: Path, name: str, method: object, *options: object) -> Iterator[harness.Record]:
    x, y, x_test, y_test = harness.load(folder, name)
    centre, spread = y.mean(dtype=float), y.std(dtype=float)
    unit = spread if name == RAW_UNITS else 1
    for seconds, (mean, std) in method(x, (y - centre) / spread, x_test, *options):
        z = (mean - (y_test - centre) / spread) / std
        yield {
            "seconds": seconds,
            "RMSE": float(unit * np.sqrt(np.mean((z * std) ** 2))),
            "NLL": float(np.mean(np.log(unit * std) - norm.logpdf(z))),
            "CRPS": float(
                unit * np.mean(std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5))
            ),
            "coverage": float(np.mean(abs(z) < 1.96)),
        }


def main() -> None:
    args = harness.comparison_parser(
        __doc__, TABLES + SPATIAL + LARGE + SMALL, seeds=3
    ).parse_args()
    results = {
        name: harness.compare(args, name, evaluate, (regressor,), methods(name))
        for name in args.sets
    }
    columns = {
        "RMSE": ".4f",
        "NLL": ".3f",
        "CRPS": ".4f",
        "coverage": ".1%",
        "seconds": ".1f",
        "peak GB": ".2f",
    }
    harness.report(args.out / "regression", results, columns)


if __name__ == "__main__":
    main()
