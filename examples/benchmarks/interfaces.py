"""The time of each call that users make, at three sizes, on Friedman's first function."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gpytorch
import harness
import numpy as np
import peers
import torch
from sklearn.datasets import make_friedman1

import gpytorch_dignet as dignet

COLUMNS, QUERIES = 5, 1_000_000
#: BoTorch's line searches solve for all rows a dozen times, so its fit stops at this many.
MOST_FITTED_ROWS = 100_000
START = """
import time; start = time.perf_counter()
import gpytorch, sklearn.base; between = time.perf_counter()
import gpytorch_dignet, numpy; imported = time.perf_counter()
x = numpy.random.default_rng(0).random((1000, 5))
gpytorch_dignet.DigitalNetGPRegressor(progress=False).fit(x, x.prod(1)).predict(x, return_std=True)
print(between - start, imported - start, time.perf_counter() - imported)
"""


class Clock(dict[str, float]):
    @contextlib.contextmanager
    def __call__(self, call: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[call] = time.perf_counter() - start


def regressor(clock: Clock, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> None:
    with clock("fit"):
        model = dignet.DigitalNetGPRegressor(progress=False).fit(x, y)
    clock["predict 1 row"] = harness.best_time(lambda: model.predict(x[:1], True), 20)
    with clock("predict 1e6 rows"):
        model.predict(queries, return_std=True)
    with clock("10 draws at 1e4 rows"):
        model.sample_y(queries[:10_000], 10)
    with tempfile.TemporaryDirectory() as folder:
        with clock("save"):
            model.save(path := Path(folder, "model.npz"))
        with clock("load"):
            model.load(path)
    with clock("partial_fit, 50 rows"):
        model.partial_fit(x[:50], y[:50])


def classifier(clock: Clock, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> None:
    with clock("fit"):
        model = dignet.DigitalNetGPClassifier(progress=False).fit(x, y > 0)
    clock["predict 1 row"] = harness.best_time(lambda: model.predict_proba(x[:1]), 20)
    with clock("predict 1e6 rows"):
        model.predict_proba(queries)


@torch.no_grad()
def _query(clock: Clock, model: gpytorch.models.GP, queries: np.ndarray) -> None:
    inputs = torch.tensor(queries).float()
    with clock("first variance"):
        _ = model.eval()(inputs[:1]).variance
    clock["predict 1 row"] = harness.best_time(lambda: model(inputs[:1]).variance, 5)
    with clock("predict 1e6 rows"):
        _ = [model(chunk).variance for chunk in inputs.split(50_000)]


def exact(clock: Clock, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> None:
    inputs, targets = torch.tensor(x).float(), torch.tensor(y).float()
    with clock("from_data"):
        kernel = dignet.DigitalNetInterpolationKernel.from_data(inputs, targets)
    model = peers.ExactModel(inputs, targets, gpytorch.kernels.ScaleKernel(kernel))
    with clock("one step"):
        model.loss().backward()
    _query(clock, model, queries)
    with clock("10 draws at 1e4 rows"), torch.no_grad():
        model(torch.tensor(queries[:10_000]).float()).rsample(torch.Size([10]))


def variational(clock: Clock, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> None:
    inputs, labels = torch.tensor(x).float(), torch.tensor(y > 0).long()
    with clock("build"):
        model = dignet.DigitalNetVariationalGP(inputs, labels)
    elbo = gpytorch.mlls.VariationalELBO(dignet.LogisticBernoulliLikelihood(), model, len(x))
    batch = inputs[: peers.BATCH_SIZE], labels[: peers.BATCH_SIZE]
    clock["one step"] = harness.best_time(lambda: elbo(model(batch[0]), batch[1]).backward(), 3)
    _query(clock, model, queries)


def botorch(clock: Clock, x: np.ndarray, y: np.ndarray, _: np.ndarray) -> None:
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf

    inputs, targets = torch.tensor(x), torch.tensor(y)
    kernel = dignet.DigitalNetInterpolationKernel.from_data(inputs, targets)
    model = SingleTaskGP(inputs, targets[:, None], covar_module=kernel)
    model.likelihood.noise = 0.05
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    with clock("one step"):
        mll(model(inputs), model.train_targets).backward()
    if len(x) <= MOST_FITTED_ROWS:
        with clock("fit, 5 iterations"):
            fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 5}})
    with clock("optimize_acqf"):
        bounds = torch.stack([torch.zeros(COLUMNS), torch.ones(COLUMNS)]).double()
        improvement = LogExpectedImprovement(model, targets.max())
        optimize_acqf(improvement, bounds, 1, 4, 256, options={"maxiter": 20})


INTERFACES = {
    "regressor": regressor,
    "classifier": classifier,
    "ExactGP": exact,
    "variational": variational,
    "BoTorch": botorch,
}


def measure(name: str, n: int) -> Iterator[harness.Record]:
    x, y = make_friedman1(n, COLUMNS, noise=1.0, random_state=0)
    y, queries = (y - y.mean()) / y.std(), np.random.default_rng(1).random((QUERIES, COLUMNS))
    regressor(Clock(), x[:500], y[:500], queries[:9])  # loads the compiled code
    INTERFACES[name](clock := Clock(), x, y, queries)
    yield clock


def start() -> Iterator[harness.Record]:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", START], os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, warm = (subprocess.check_output(command, env=env).split() for _ in range(2))
    names = "import GPyTorch and scikit-learn", "import those and this package"
    names += "first fit of 1,000 rows, warm cache", "the same, cold cache"
    yield dict(zip(names, map(float, [*warm, cold[-1]]), strict=True))


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 10_000, 1_000_000])
    parser.add_argument("--interfaces", nargs="+", default=[*INTERFACES], choices=INTERFACES)
    args, rows = parser.parse_args(), []
    for name in args.interfaces:
        runs = [harness.run(args.out, f"{name} {n}", measure, name, n)[0] for n in args.rows]
        for call in runs[0]:
            cells = (f"{run[call]:.3g}" if call in run else "not run" for run in runs)
            rows.append((name, call, *cells))
    header = "interface", "seconds", *(f"{n:,} rows" for n in args.rows)
    harness.write_table(args.out / "interfaces.md", header, rows)
    (record,) = harness.run(args.out, "start", start)
    rows = [(name, f"{seconds:.1f}") for name, seconds in record.items() if name != "peak GB"]
    harness.write_table(args.out / "start.md", ("in a new process", "seconds"), rows)


if __name__ == "__main__":
    main()
