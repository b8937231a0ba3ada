"""How time, memory and error change with the number of rows, beside an exact Matern GP."""

from __future__ import annotations

from collections.abc import Iterator

import harness
import numpy as np
import peers
from regression import regressor

#: The exact GP is run up to this many rows.
EXACT_ROWS = 2000


def surface(x: np.ndarray) -> np.ndarray:
    return np.sin(9 * x[:, 0]) * np.cos(7 * x[:, 1] * x[:, -1]) + 0.3 * np.sin(
        40 * x[:, 0] * x[:, 1]
    )


def measure(n: int, d: int, exact: bool) -> Iterator[harness.Record]:
    rng = np.random.default_rng(0)
    x, test_x = rng.random((n, d), dtype=np.float32), rng.random((2000, d), dtype=np.float32)
    y = surface(x) + 0.3 * rng.standard_normal(n, dtype=np.float32)
    for seconds, (mean, _) in (
        peers.exact_matern(x, y, test_x, [50]) if exact else regressor(x, y, test_x, 0)
    ):
        yield {"seconds": seconds, "RMSE": float(np.sqrt(np.mean((mean - surface(test_x)) ** 2)))}


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[300, 1000, 2000, *(10**k for k in range(4, 8))]
    )
    parser.add_argument("--dims", nargs="+", type=int, default=[3])
    args, rows = parser.parse_args(), []
    for d in args.dims:
        for n in args.rows:
            for exact in (False, True)[: 1 + (n <= EXACT_ROWS)]:
                (r,) = harness.run(args.out, f"scaling {n} {d} {exact}", measure, n, d, exact)
                label = "exact Matern" if exact else harness.OURS
                rows.append(
                    (
                        f"{n:,}",
                        d,
                        label,
                        f"{r['RMSE']:.4f}",
                        f"{r['seconds']:.1f}",
                        f"{r['peak GB']:.2f}",
                    )
                )
    harness.write_table(
        args.out / "scaling.md", ("rows", "d", "method", "RMSE", "seconds", "peak GB"), rows
    )


if __name__ == "__main__":
    main()
