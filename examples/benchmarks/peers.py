"""The methods that the benchmarks compare with, each as a generator of timed predictions.

A peer takes ``(x_train, y_train, x_test)`` and yields ``(seconds, prediction)`` at one or more
budgets. The seconds cover fitting so far and one prediction of the test rows. A regression peer
gets standardised targets and predicts ``(mean, std)``; a classifier predicts probabilities.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

Run = Iterator[tuple[float, Any]]
NUM_INDUCING = 512
BATCH_SIZE = 1024


class ExactModel(gpytorch.models.ExactGP):
    """The model of GPyTorch's tutorials, around any kernel."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def loss(self) -> torch.Tensor:
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        return -mll(self(*self.train_inputs), self.train_targets)


class SparseVariationalModel(gpytorch.models.ApproximateGP):
    """SVGP with learned inducing points; with classes, one latent function for each."""

    def __init__(self, inducing: torch.Tensor, num_latents: int | None = None) -> None:
        batch = torch.Size([num_latents] if num_latents else [])
        q = gpytorch.variational.CholeskyVariationalDistribution(len(inducing), batch_shape=batch)
        strategy = gpytorch.variational.VariationalStrategy(self, inducing, q)
        if num_latents:
            strategy = gpytorch.variational.IndependentMultitaskVariationalStrategy(
                strategy, num_latents
            )
        super().__init__(strategy)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = matern(inducing.shape[1])

    forward = ExactModel.forward


def matern(num_dims: int, nu: float = 1.5) -> gpytorch.kernels.Kernel:
    return gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu, ard_num_dims=num_dims))


def standardise(x: np.ndarray, x_test: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    scale = StandardScaler().fit(x.astype(float)).transform
    return torch.tensor(scale(x)).float(), torch.tensor(scale(x_test)).float()


def train(
    module: torch.nn.Module,
    losses: Iterator[torch.Tensor],
    predict: Callable[[], Any],
    steps: Sequence[int],
    rate: float,
) -> Run:
    """Run Adam, with the rate falling to a third, and predict after each count in ``steps``."""
    optimiser = torch.optim.Adam(module.parameters(), lr=rate)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimiser, 3 ** (-1 / steps[-1]))
    seconds = 0.0
    for done, stop in itertools.pairwise([0, *steps]):
        start = time.perf_counter()
        module.train()
        for loss in itertools.islice(losses, stop - done):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            decay.step()
        seconds += time.perf_counter() - start
        start = time.perf_counter()
        module.eval()
        with torch.no_grad():
            prediction = predict()
        yield seconds + time.perf_counter() - start, prediction


def moments(model: Any, likelihood: Any, x_test: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    with gpytorch.settings.fast_pred_var():
        parts = (likelihood(model(chunk)) for chunk in x_test.split(4096))
        mean, std = torch.cat([torch.stack([p.mean, p.stddev]) for p in parts], dim=1).numpy()
    return mean, std


def svgp(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: Sequence[int]) -> Run:
    """SVGP on minibatches; integer targets make it a Bernoulli or softmax classifier."""
    inputs, queries = standardise(x, x_test)
    classes = int(y.max()) + 1 if y.dtype.kind in "iu" else 0
    targets = torch.tensor(y).long() if classes > 2 else torch.tensor(y).float()
    inducing = inputs[torch.randperm(len(x))[:NUM_INDUCING]]
    model = SparseVariationalModel(inducing, classes if classes > 2 else None)
    if classes > 2:
        likelihood = gpytorch.likelihoods.SoftmaxLikelihood(None, classes, mixing_weights=False)
    elif classes:
        likelihood = gpytorch.likelihoods.BernoulliLikelihood()
    else:
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))

    def losses() -> Iterator[torch.Tensor]:
        while True:
            rows = torch.randint(len(x), (BATCH_SIZE,))
            yield -elbo(model(inputs[rows]), targets[rows])

    def probabilities(chunk: torch.Tensor) -> torch.Tensor:
        latent = model(chunk)
        if classes > 2:
            samples = torch.distributions.Normal(latent.mean, latent.stddev).sample((256,))
            return samples.softmax(-1).mean(0)
        positive = likelihood(latent).probs
        return torch.stack([1 - positive, positive], dim=1)

    def predict() -> Any:
        if not classes:
            return moments(model, likelihood, queries)
        return torch.cat([probabilities(chunk) for chunk in queries.split(BATCH_SIZE)]).numpy()

    return train(elbo, losses(), predict, steps, rate=0.02)


def exact(model: ExactModel, x_test: torch.Tensor, steps: Sequence[int]) -> Run:
    """The tutorials' Adam loop on the exact marginal likelihood."""
    losses = (model.loss() for _ in itertools.count())
    return train(model, losses, lambda: moments(model, model.likelihood, x_test), steps, rate=0.1)


def exact_matern(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: Sequence[int]) -> Run:
    """An exact GP with an ARD Matern 5/2 kernel, by Cholesky in float64."""
    inputs, queries = standardise(x, x_test)
    model = ExactModel(inputs, torch.tensor(y), matern(x.shape[1], 2.5)).double()
    with gpytorch.settings.max_cholesky_size(len(x)):
        yield from exact(model, queries.double(), steps)


def sgpr(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: Sequence[int]) -> Run:
    inputs, queries = standardise(x, x_test)
    model = ExactModel(inputs, torch.tensor(y).float(), matern(x.shape[1]))
    inducing = inputs[torch.randperm(len(x))[:NUM_INDUCING]]
    model.covar_module = gpytorch.kernels.InducingPointKernel(
        model.covar_module, inducing, model.likelihood
    )
    return exact(model, queries, steps)


def grid_kernel(num_dims: int) -> gpytorch.kernels.Kernel:
    """Grid KISS-GP with 40,000 points: 200 x 200 in two dimensions."""
    return gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.GridInterpolationKernel(
            gpytorch.kernels.MaternKernel(1.5, ard_num_dims=num_dims),
            grid_size=round(40_000 ** (1 / num_dims)),
            num_dims=num_dims,
        )
    )


def grid_kiss(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: Sequence[int]) -> Run:
    """Grid KISS-GP, without the preconditioner that exhausts the memory at this size."""
    inputs, queries = standardise(x, x_test)
    model = ExactModel(inputs, torch.tensor(y).float(), grid_kernel(x.shape[1]))
    with gpytorch.settings.max_preconditioner_size(0):
        yield from exact(model, queries, steps)


def gpboost(
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    smoothness: float = 1.5,
    most_rows: int | None = None,
) -> Run:
    """A Matern GP by Vecchia's approximation on 20 neighbours; Laplace for binary labels.

    With ``most_rows``, it trains on that many, in 100 patches, and then predicts from all.
    """
    import gpboost

    start, binary = time.perf_counter(), y.dtype.kind in "iu"

    def build(rows: Any) -> Any:
        return gpboost.GPModel(
            gp_coords=x[rows].astype(float),
            cov_function="matern",
            cov_fct_shape=smoothness,
            gp_approx="vecchia",
            num_neighbors=20,
            likelihood="bernoulli_probit" if binary else "gaussian",
            num_parallel_threads=torch.get_num_threads(),
        )

    if most_rows:
        centres = x[np.random.default_rng(0).choice(len(x), 100)]
        rows = np.unique(KDTree(x).query(centres, most_rows // 100)[1])
        found = build(rows).fit(y=y[rows].astype(float)).get_cov_pars(format_pandas=False)
        model, parameters = build(...), {"y": y.astype(float), "cov_pars": np.ravel(found)}
    else:
        model = build(...).fit(y=y.astype(float), X=np.ones((len(x), 1)))
        parameters = {"X_pred": np.ones((len(x_test), 1))}
    found = model.predict(gp_coords_pred=x_test.astype(float), predict_var=True, **parameters)
    mean = found["mu"]
    prediction = np.stack([1 - mean, mean], axis=1) if binary else (mean, np.sqrt(found["var"]))
    yield time.perf_counter() - start, prediction


def lightgbm(x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> Run:
    """Boosted trees, stopped on a tenth of the rows, which also give one variance for all."""
    import lightgbm

    start = time.perf_counter()
    classify = y.dtype.kind in "iu"
    x_fit, x_stop, y_fit, y_stop = train_test_split(
        x, y, test_size=0.1, stratify=y if classify else None
    )
    model = (lightgbm.LGBMClassifier if classify else lightgbm.LGBMRegressor)(
        n_estimators=3000,
        learning_rate=0.05,
        num_leaves=63 if classify else 127,
        n_jobs=torch.get_num_threads(),
        verbose=-1,
    )
    stop = lightgbm.early_stopping(50, verbose=False)
    model.fit(x_fit, y_fit, eval_set=[(x_stop, y_stop)], callbacks=[stop])
    if classify:
        prediction = model.predict_proba(x_test)
    else:
        spread = np.sqrt(np.mean((model.predict(x_stop) - y_stop) ** 2))
        prediction = model.predict(x_test), np.full(len(x_test), spread)
    yield time.perf_counter() - start, prediction
