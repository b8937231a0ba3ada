import copy

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from gpytorch_dignet import (
    CategoricalLikelihood,
    DigitalNetVariationalGP,
    DigitalNetVariationalStrategy,
    LogisticBernoulliLikelihood,
)
from tests.reference import adam, blobs, dense_features, dense_posterior, small_kernel, wave


class Poisson(gpytorch.likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples):
        return torch.distributions.Poisson(function_samples.exp())


def fit(model, likelihood, x, y, steps=150):
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))

    def loss():
        rows = torch.randint(len(y), (256,))
        return -elbo(model(x[rows]), y[rows]).sum()

    losses = adam(elbo.parameters(), loss, steps, rate=0.05)
    elbo.eval()
    return losses


def randomised(**kwargs):
    model = DigitalNetVariationalGP(
        torch.rand(50, 2).double(), covar_module=small_kernel(), num_sites=10, **kwargs
    )
    for parameter in model.variational_strategy._variational_distribution.parameters():
        parameter.data.normal_(std=0.5)
    return model


def test_the_posterior_and_its_kl_are_those_of_an_explicit_gaussian():
    model, x = randomised(), torch.rand(20, 2).double()
    strategy, kernel = model.variational_strategy, model.covar_module
    q = strategy._variational_distribution
    sites, rows = (
        dense_features(kernel.geometry, z) * kernel.spectrum().sqrt()
        for z in (strategy.inducing_points, x)
    )
    identity = torch.eye(sites.shape[1]).double()
    covariance = torch.linalg.inv(identity + sites.T * (4 * q.raw_site_precision).exp() @ sites)
    normal = torch.distributions.MultivariateNormal
    kl = torch.distributions.kl_divergence(
        normal(q.variational_mean, covariance), normal(0 * identity[0], identity)
    )
    found = model(x)
    torch.testing.assert_close(
        (found.mean, found.covariance_matrix, strategy.kl_divergence(), strategy.kl_divergence()),
        (rows @ q.variational_mean, rows @ covariance @ rows.T, kl, kl),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("likelihood", "observe", "scale"),
    [
        (
            gpytorch.likelihoods.BernoulliLikelihood,
            lambda f: (f + torch.randn_like(f) > 0).float(),
            2,
        ),
        (LogisticBernoulliLikelihood, lambda f: f.sigmoid().bernoulli(), 3),
        (gpytorch.likelihoods.GaussianLikelihood, lambda f: f + 0.2 * torch.randn_like(f), 1),
        (Poisson, lambda f: torch.poisson(f.exp()), 2),
    ],
)
def test_recovers_the_latent_function_under_any_likelihood(likelihood, observe, scale):
    x, test_x = torch.rand(4000, 2), torch.rand(300, 2)
    model = DigitalNetVariationalGP(x, covar_module=ScaleKernel(small_kernel()), num_sites=16)
    fit(model, likelihood(), x, observe(scale * wave(x)))
    assert (model(test_x).mean / scale - wave(test_x)).square().mean().sqrt() < 0.17


def test_the_elbo_is_below_the_exact_marginal_likelihood():
    x = torch.rand(300, 2)
    y, likelihood = wave(x) + 0.3 * torch.randn(300), gpytorch.likelihoods.GaussianLikelihood()
    model = DigitalNetVariationalGP(x, covar_module=small_kernel())
    fit(model, likelihood, x, y)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 300)(model(x), y)
    prior = model.forward(x)
    exact = dense_posterior(prior.covariance_matrix.double(), likelihood.noise, y - prior.mean)[0]
    assert exact - 0.1 < elbo < exact


@pytest.mark.parametrize("stock", [False, True])
def test_three_easy_classes(stock):
    (x, labels), (test_x, test_labels) = blobs(600), blobs(300)
    likelihood = (
        gpytorch.likelihoods.SoftmaxLikelihood(None, 3, False) if stock else CategoricalLikelihood()
    )
    model = DigitalNetVariationalGP(x, labels, num_latents=3)
    fit(model, likelihood, x, labels, steps=40)
    probabilities = CategoricalLikelihood()(model(test_x)).probs
    assert (probabilities.argmax(1) == test_labels).float().mean() > 0.95
    torch.testing.assert_close(CategoricalLikelihood()(model(test_x[:3])).probs, probabilities[:3])
    assert (model(torch.full((1, 2), 30.0)).variance > 2 * model(test_x).variance.mean()).all()


def test_works_under_a_feature_network():
    class Deep(gpytorch.models.ApproximateGP):
        def __init__(self, x):
            kernel = ScaleKernel(small_kernel(bounds=[(-1, 1)] * 2))
            super().__init__(DigitalNetVariationalStrategy(self, kernel, x, num_sites=16))
            self.network = torch.nn.Sequential(torch.nn.Linear(10, 2), torch.nn.Tanh())
            self.covar_module = kernel

        def forward(self, x):
            covariance = self.covar_module(self.network(x))
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), covariance)

    x = torch.randn(3000, 10)
    model, labels = Deep(x), (x[:, 2] + x[:, 7] > 0).float()
    fit(model, LogisticBernoulliLikelihood(), x[:2500], labels[:2500])
    assert ((model(x[2500:]).mean > 0) == labels[2500:]).float().mean() > 0.95


def test_runs_on_a_net_of_a_million_points():
    x = torch.rand(1000, 2)
    model = DigitalNetVariationalGP(
        x, covar_module=small_kernel(net_size=1 << 20, num_nets=1), num_sites=16
    )
    before = model(x).mean.clone()
    fit(model, LogisticBernoulliLikelihood(), x, (x[:, 0] > 0.5).float(), steps=3)
    assert ((model(x).mean - before) * (x[:, 0] - 0.5)).mean() > 0


def test_loads_into_another_layout_and_copies_in_training():
    model, x = randomised(num_latents=2), torch.rand(5, 2).double()
    expected = model(x)
    other = DigitalNetVariationalGP(
        x, covar_module=small_kernel(net_size=64, num_nets=2, seed=5), num_latents=2
    )
    other.eval()(x)
    other.load_state_dict(copy.deepcopy(model).state_dict())
    torch.testing.assert_close(
        (other(x).mean, other(x).variance), (expected.mean, expected.variance)
    )


def test_refuses_labels_that_the_likelihood_would_misread():
    latent = randomised()(torch.rand(2, 2).double())
    with pytest.raises(ValueError, match="0 and 1"):
        LogisticBernoulliLikelihood().expected_log_prob(torch.tensor([-1.0, 1.0]), latent)
    with pytest.raises(ValueError, match="argmax"):
        CategoricalLikelihood().expected_log_prob(
            torch.eye(2), randomised(num_latents=2)(torch.rand(2, 2).double())
        )
