"""How time, memory and error change with the number of rows, on a known function."""

from __future__ import annotations

from collections.abc import Iterator

import harness
import numpy as np
import peers
from classification import classifier
from regression import regressor
from scipy.special import expit

FEW_ROWS, NOISELESS_ROWS = [100, 300, 1000, 2000], [10_000, 100_000, 1_000_000]


def surface(x: np.ndarray) -> np.ndarray:
    broad = np.sin(9 * x[:, 0]) * np.cos(7 * x[:, 1] * x[:, -1])
    return broad + 0.3 * np.sin(40 * x[:, 0] * x[:, 1])


def measure(n: int, d: int, task: str) -> Iterator[harness.Record]:
    """The error is that of the mean or of the probability, against the true one."""
    rng = np.random.default_rng(1)
    test_x, x = (rng.random((count, d), dtype=np.float32) for count in (5000, n))
    noise = 0.001 if task == "noiseless" else 0.3
    truth, y = surface(test_x), surface(x) + noise * rng.standard_normal(n, dtype=np.float32)
    if task == "labels":
        labels = (rng.random(n, dtype=np.float32) < expit(3 * surface(x))).astype(np.int8)
        ((seconds, table),) = classifier(x, labels, test_x, "variational", 0)
        errors = table[:, 1] - expit(3 * truth)
    else:
        method, option = {
            "regression": (regressor, 0),
            "noiseless": (regressor, 0),
            "exact Matern": (peers.exact_matern, [100]),
            "SVGP": (peers.svgp, [400]),
        }[task]
        ((seconds, (mean, _)),) = method(x, y, test_x, option)
        errors = mean - truth
    yield {"seconds": seconds, "RMSE": float(np.sqrt(np.mean(errors**2)))}


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**k for k in range(4, 8)])
    parser.add_argument("--dims", nargs="+", type=int, default=[2, 3, 10])
    parser.add_argument("--tasks", nargs="+", default=["regression", "labels"])
    args = parser.parse_args()

    def cell(n: int, d: int, task: str) -> str:
        (r,) = harness.run(args.out, f"scaling {n} {d} {task}", measure, n, d, task)
        return f"{r['RMSE']:.4f}, {r['seconds']:.1f} s, {r['peak GB']:.1f} GB"

    rows = [
        (task, d, *(cell(n, d, task) for n in args.rows)) for task in args.tasks for d in args.dims
    ]
    rows.append(("SVGP, 400 steps", 3, *(cell(n, 3, "SVGP") for n in args.rows)))
    header = "task", "d", *(f"{n:,} rows" for n in args.rows)
    harness.write_table(args.out / "scaling.md", header, rows)
    rows = [(d, *(cell(n, d, "noiseless") for n in NOISELESS_ROWS)) for d in (2, 3)]
    header = "d", *(f"{n:,} rows" for n in NOISELESS_ROWS)
    harness.write_table(args.out / "noiseless.md", header, rows)
    rows = [
        (label, d, *(cell(n, d, task) for n in FEW_ROWS))
        for d in (2, 10)
        for label, task in ((harness.OURS, "regression"), ("exact Matérn", "exact Matern"))
    ]
    header = "method", "d", *(f"{n:,} rows" for n in FEW_ROWS)
    harness.write_table(args.out / "few_rows.md", header, rows)


if __name__ == "__main__":
    main()
