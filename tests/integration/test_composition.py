"""The kernel wherever a built-in one goes: sums, batches, tasks and networks."""

import contextlib

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import LinearKernel, MultitaskKernel, ScaleKernel
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from torch.utils._python_dispatch import TorchDispatchMode

from tests.reference import (
    StockGP,
    assert_posterior_close,
    check_against_dense,
    dense_kernel,
    dense_posterior,
    marginal_likelihood,
    small_kernel,
    train,
    wave,
    wave_data,
)


def on_column(j):
    return ScaleKernel(small_kernel(1, 32, 3, active_dims=[j], seed=j))


KERNELS = {
    "alone": lambda: ScaleKernel(small_kernel()),
    "trend last": lambda: ScaleKernel(small_kernel()) + LinearKernel(),
    "trend first": lambda: ScaleKernel(LinearKernel() + small_kernel()),
    "two nets": lambda: on_column(0) + on_column(1),
}


class Multitask(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, MultitaskGaussianLikelihood(2))
        self.covar_module = MultitaskKernel(small_kernel(), num_tasks=2)

    def forward(self, x):
        return MultitaskMultivariateNormal(x.new_zeros(*x.shape[:-1], 2), self.covar_module(x))


class Independent(StockGP):
    def __init__(self, x, y):
        kernel = ScaleKernel(small_kernel(), batch_shape=torch.Size([2]))
        super().__init__(x, y, kernel, MultitaskGaussianLikelihood(2), batch_shape=[2])
        kernel.outputscale = torch.tensor([0.5, 2.0])

    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class DeepKernel(StockGP):
    def __init__(self, x, y):
        super().__init__(x, y, ScaleKernel(small_kernel(bounds=[(-1, 1)] * 2)))
        self.network = torch.nn.Sequential(torch.nn.Linear(x.shape[-1], 2), torch.nn.Tanh())

    def forward(self, x):
        return super().forward(self.network(x))


def two_targets(n):
    x, y = wave_data(n)
    return x, torch.stack([y, x[:, 0] - y], dim=1)


@pytest.mark.parametrize("n", [300, 899, 1025])
@pytest.mark.parametrize("name", KERNELS)
def test_sums_match_dense(name, n):
    model = StockGP(*wave_data(n), KERNELS[name]())
    train(model, 3, rate=1.0)
    check_against_dense(model, torch.rand(200, 2))


@pytest.mark.parametrize("n", [899, 900, 1025])
def test_products_are_the_dense_product(n):
    first, second, x = on_column(0), on_column(1), torch.rand(n, 2)
    torch.testing.assert_close(
        dense_kernel(first * second, x), dense_kernel(first, x) * dense_kernel(second, x)
    )


def test_eagerly_evaluated_kernels_keep_the_strategy():
    with gpytorch.settings.lazily_evaluate_kernels(False):
        check_against_dense(StockGP(*wave_data(1000), small_kernel()), torch.rand(200, 2))


@pytest.mark.parametrize("n", [200, 1000])
@pytest.mark.parametrize("own_rows", [False, True])
def test_a_batch_of_models_with_their_own_parameters(n, own_rows):
    x = torch.rand(3, n, 2) if own_rows else torch.rand(n, 2)
    kernel = small_kernel(batch_shape=torch.Size([3]))
    kernel.base_kernel.weights = torch.rand(3, 1, 2) + 0.2
    model = StockGP(x, wave(x) + 0.1 * torch.randn(3, n), kernel, batch_shape=[3])
    train(model, 2, rate=1.0)
    check_against_dense(model, torch.rand(*x.shape[:-2], 200, 2))


@pytest.mark.parametrize("n", [150, 900])
@pytest.mark.parametrize("model_class", [Multitask, Independent])
def test_several_outputs_match_dense(model_class, n):
    (x, y), test_x = two_targets(n), torch.rand(150, 2)
    model = model_class(x, y).double()
    train(model, 3, rate=0.5)
    prior = model.forward(torch.cat([x, test_x]).double())
    noise = (model.likelihood.task_noises + model.likelihood.noise).repeat(n)
    residual = (y - prior.mean[:n]).flatten()
    likelihood, mean, covariance = dense_posterior(prior.covariance_matrix, noise, residual)
    found = model(test_x.double())
    assert_posterior_close(
        (found.mean - prior.mean[n:]).flatten(), found.variance.flatten(), mean, covariance.diag()
    )
    assert abs(marginal_likelihood(model) - likelihood) < 0.005


def test_a_prior_pulls_on_the_weights():
    kernel = small_kernel()
    kernel.base_kernel.register_prior(
        "prior", gpytorch.priors.LogNormalPrior(-3.0, 0.01), "weights"
    )
    train(StockGP(*wave_data(900), kernel), 8, rate=0.3)
    assert (kernel.base_kernel.weights < 0.1).all()


@pytest.mark.parametrize("n", [200, 1500])
def test_a_deep_kernels_gradient_matches_dense_autograd(n):
    model = DeepKernel(*wave_data(n, 4, dtype=torch.float64)).double()
    (found,) = torch.autograd.grad(marginal_likelihood(model), model.network[0].weight)
    features = model.network(*model.train_inputs)
    entries = model.covar_module(features).to_dense()
    dense = torch.distributions.MultivariateNormal(
        0 * features[:, 0], entries + model.likelihood.noise * torch.eye(n)
    )
    (expected,) = torch.autograd.grad(
        dense.log_prob(model.train_targets) / n, model.network[0].weight
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_a_deep_kernel_finds_its_features():
    x, test_x = torch.rand(1200, 6), torch.rand(200, 6)
    model = DeepKernel(x, torch.sin(3 * (x[:, 0] - x[:, 3])) + 0.05 * torch.randn(1200))
    train(model, 50)
    assert (model(test_x).mean - torch.sin(3 * (test_x[:, 0] - test_x[:, 3]))).std() < 0.06


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    "build",
    [
        *(lambda n, name=name: StockGP(*wave_data(n), KERNELS[name]()) for name in KERNELS),
        lambda n: Multitask(*two_targets(n)),
        lambda n: Independent(*two_targets(n)),
        lambda n: DeepKernel(*wave_data(n, 4)),
    ],
    ids=[*KERNELS, "multitask", "independent", "deep"],
)
def test_nothing_goes_dense_at_fifty_thousand_rows(build):
    model = build(50_000)
    with LargestTensor() as largest, contextlib.ExitStack() as stack:
        stack.enter_context(gpytorch.settings.fast_computations(False, False, False))
        train(model, 1)
        stack.enter_context(torch.no_grad())
        posterior = model(torch.rand(10_000, model.train_inputs[0].shape[-1]))
        assert isinstance(posterior, MultivariateNormal)
        assert (posterior.variance > 0).all() and posterior.sample().isfinite().all()
        assert model.forward(*model.train_inputs).sample().isfinite().all()
    assert largest.size < 200e6
