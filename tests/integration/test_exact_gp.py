"""A stock ExactGP under default settings, against a dense float64 reference."""

import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from gpytorch_dignet import DigitalNetInterpolationKernel, settings
from gpytorch_dignet.solver import posterior, weight_space
from tests.reference import (
    StockGP,
    check_against_dense,
    dense_kernel,
    dense_posterior,
    marginal_likelihood,
    small_kernel,
    train,
    wave,
    wave_data,
)

BOTH_PATHS = pytest.mark.parametrize("n", [300, 1500])


def from_data(x, y, **kwargs):
    return StockGP(x, y, ScaleKernel(DigitalNetInterpolationKernel.from_data(x, y)), **kwargs).to(
        x.dtype
    )


def small_model(n, noise=0.02, **kwargs):
    model = StockGP(*wave_data(n), ScaleKernel(small_kernel(**kwargs)))
    model.likelihood.noise = noise
    return model.eval()


def test_a_large_table_is_predicted_in_weight_space(monkeypatch):
    monkeypatch.setattr(posterior, "_WEIGHT_SPACE_ROWS", 2000)
    monkeypatch.setattr(weight_space, "BATCH_ROWS", 1024)
    monkeypatch.setattr(posterior, "build_system", None)
    model = StockGP(*wave_data(2500, 5), ScaleKernel(small_kernel(5, 1024, 40)))
    model.likelihood.noise = 0.1
    with torch.no_grad():
        model.eval()(torch.rand(1, 5))
    check_against_dense(pickle.loads(pickle.dumps(model)), torch.rand(200, 5))


def clusters(n, dtype):
    centres = torch.rand(8, 2, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return centres[torch.randint(8, (n,))] + torch.logspace(-3, -1, n, dtype=dtype)[
        :, None
    ] * torch.randn(n, 2, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dense_clustered_nearly_noiseless_data(dtype):
    x = clusters(4000, dtype)
    model = from_data(x, wave(x) + 0.01 * torch.randn(4000, dtype=dtype))
    model.likelihood.noise = 1.1e-4
    check_against_dense(
        model, torch.cat([clusters(300, dtype), torch.rand(200, 2, dtype=dtype), x[:50]])
    )


@pytest.mark.parametrize(("d", "noise"), [(1, 0.01), (3, 0.7), (8, 0.02), (8, 2e-4)])
def test_scattered_data(d, noise):
    x, y = wave_data(3000, d, noise**0.5)
    model = from_data(x, y + x.prod(1))
    model.likelihood.noise = noise
    check_against_dense(model, torch.rand(400, d))


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
def test_a_rough_prior_with_little_noise(interpolation):
    model = small_model(
        3000, 1e-3, num_dims=2, net_size=4096, num_nets=8, interpolation=interpolation
    )
    model.covar_module.base_kernel.base_kernel.decay = 1.0
    check_against_dense(model, torch.rand(400, 2))


@pytest.mark.parametrize("n", [400, 1200])
@pytest.mark.parametrize("extra", [False, True])
def test_known_noise_over_six_orders_of_magnitude(n, extra):
    (x, y), noise = wave_data(n, noise=0, dtype=torch.float64), torch.logspace(-5, 1, n).double()
    x[-1] = x[0]
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(
        noise, learn_additional_noise=extra
    )
    model = StockGP(
        x, y + noise.sqrt() * torch.randn(n), small_kernel(net_size=4096), likelihood
    ).double()
    check_against_dense(model, torch.cat([x[:1], torch.rand(300, 2)]))
    assert extra or abs(model(x[:1]).mean - model.train_targets[0]) < 0.01


def test_the_loss_and_its_gradient_are_repeatable_and_near_the_dense_ones():
    model, state = small_model(3000).double(), torch.get_rng_state()

    def evaluate():
        value = marginal_likelihood(model)
        return value, torch.autograd.grad(value, list(model.parameters()))

    first = evaluate()
    torch.testing.assert_close(first, evaluate(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    with gpytorch.settings.max_cholesky_size(3000):
        torch.testing.assert_close(first, evaluate(), rtol=0.01, atol=5e-4)


def test_lbfgs_finishes_near_adams_optimum():
    model = small_model(3000, noise=0.3).train()
    reached = train(copy.deepcopy(model), 25, rate=0.3)[-1]
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=25, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = -marginal_likelihood(model)
        loss.backward()
        return loss

    optimiser.step(closure)
    assert closure() < reached + 0.005


@BOTH_PATHS
def test_a_variance_does_not_depend_on_the_query_or_the_caches(n):
    model, x = small_model(n), torch.rand(40, 2)
    together, alone = model(x).variance, model(x[7:8]).variance
    with gpytorch.settings.fast_pred_var():
        again = model.train().eval()(x).variance
    torch.testing.assert_close((together[7:8], together), (alone, again), rtol=1e-5, atol=0)
    assert ((together > 0) & (together < model.covar_module(x, diag=True))).all()


@BOTH_PATHS
@pytest.mark.parametrize("queries", [5, 300])
def test_joint_covariances_and_draws(n, queries):
    model, x = small_model(n), 0.4 + 0.2 * torch.rand(queries, 2)
    joint = dense_kernel(model.covar_module, torch.cat([model.train_inputs[0], x]))
    expected = dense_posterior(joint, model.likelihood.noise, model.train_targets)[2]
    with settings.num_posterior_draws(2048), torch.no_grad():
        posterior = model(x)
        for found in (posterior.covariance_matrix, posterior.sample(torch.Size([3000])).T.cov()):
            assert (found - expected).norm() < 0.2 * expected.norm()


@BOTH_PATHS
def test_stacked_candidate_sets_equal_a_loop(n):
    model, x = small_model(n), torch.rand(5, 3, 2)
    stacked, each = model(x), [model(one) for one in x]
    torch.testing.assert_close(stacked.mean, torch.stack([one.mean for one in each]))
    torch.testing.assert_close(
        stacked.covariance_matrix, torch.stack([one.covariance_matrix for one in each])
    )


@BOTH_PATHS
def test_gradients_in_the_query(n):
    model, x = small_model(n).double(), torch.rand(4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: (model(x).mean, model(x).variance), x, atol=1e-3, rtol=1e-2, eps=1e-4
    )
    alone, batch = (torch.autograd.grad(model(rows).mean[0], x)[0] for rows in (x[:1], x))
    torch.testing.assert_close(alone, batch)


@BOTH_PATHS
def test_nearest_weights_refuse_a_gradient_in_x(n):
    x = torch.rand(1, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="interpolation="):
        small_model(n, interpolation="nearest")(x).mean.backward()


@BOTH_PATHS
def test_outside_the_data_predictions_return_continuously_to_the_prior(n):
    x = torch.linspace(0, 1, n)
    model = from_data(x, x + 0.02 * torch.randn(n))
    train(model, 15, rate=0.5)
    with torch.no_grad():
        path, far = (
            model(torch.linspace(0.9, 1.3, 801)),
            model(torch.tensor([-0.2, 0.5, 1.2, 100.0])),
        )
        prior = model.covar_module(torch.tensor([100.0]), diag=True).sqrt()
    assert path.mean.diff().abs().max() < 0.01
    assert far.mean[0] < 0.3 and far.mean[2] > 0.7
    assert (far.stddev[[0, 2]] > 10 * far.stddev[1]).all()
    assert far.stddev[3] > 0.85 * prior


@BOTH_PATHS
def test_both_ways_of_adding_rows_agree(n):
    model, (x, y), test_x = small_model(n), wave_data(30), torch.rand(50, 2)
    before = model(test_x).mean
    fantasy = model.get_fantasy_model(x, y)(test_x)
    assert torch.equal(model(test_x).mean, before)
    model.set_train_data(
        torch.cat([model.train_inputs[0], x]), torch.cat([model.train_targets, y]), strict=False
    )
    torch.testing.assert_close(
        (fantasy.mean, fantasy.variance), (model(test_x).mean, model(test_x).variance)
    )


@BOTH_PATHS
def test_predictions_follow_changes_made_in_eval_mode_and_survive_copies(n):
    model, x = small_model(n), torch.rand(9, 2)
    model(x)
    model.covar_module.outputscale, model.likelihood.noise = 5.0, 0.3
    with torch.no_grad():
        expected = copy.deepcopy(model)(x).variance
        assert torch.equal(model(x).variance, expected)
        assert torch.equal(pickle.loads(pickle.dumps(model.train().eval()))(x).variance, expected)


@BOTH_PATHS
def test_missing_targets_can_be_masked(n):
    model, test_x = small_model(n), torch.rand(20, 2)
    (x,), y, kept = model.train_inputs, model.train_targets, torch.arange(n) % 7 > 0
    dropped = copy.deepcopy(model)
    dropped.set_train_data(x[kept], y[kept], strict=False)
    y[~kept] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        marginal_likelihood(model)
    with gpytorch.settings.observation_nan_policy("mask"):
        torch.testing.assert_close(
            marginal_likelihood(model) * n, marginal_likelihood(dropped) * kept.sum()
        )
        torch.testing.assert_close(
            model.eval()(test_x).mean, dropped.eval()(test_x).mean, atol=2e-3, rtol=0
        )


def test_long_training_without_noise_keeps_finite_bands():
    x = torch.linspace(0, 1, 5000)
    model = from_data(x, torch.sin(6 * x))
    train(model, 40, rate=1.0)
    lower, upper = model.likelihood(model(torch.rand(200))).confidence_region()
    assert (lower < upper).all() and (upper - lower).max() < 0.1


@pytest.mark.parametrize("n", [60, 2000])
@pytest.mark.parametrize("default", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_prior_samples(n, dtype, default):
    torch.set_default_dtype(default)
    try:
        model = small_model(n).to(dtype)
        samples = model.forward(*model.train_inputs).rsample(torch.Size([2000]))
    finally:
        torch.set_default_dtype(torch.float32)
    expected = dense_kernel(model.covar_module, model.train_inputs[0][:60])
    assert samples.dtype == dtype
    assert (samples[:, :60].T.cov() - expected).norm() < 0.1 * expected.norm()


def test_direct_solves_and_noisy_samples_do_not_fall_back_to_truncated_ones():
    model, x = small_model(1500, noise=1e-3).double(), torch.rand(1000, 2).double()
    marginal = model.likelihood(model.forward(*model.train_inputs)).lazy_covariance_matrix
    expected = torch.linalg.solve(marginal.to_dense(), model.train_targets)
    assert (marginal.solve(model.train_targets) - expected).norm() < 1e-4 * expected.norm()
    with torch.no_grad():
        observed = model.likelihood(model(x))
        ratios = observed.sample(torch.Size([300])).var(0) / observed.variance
    assert abs(ratios.mean() - 1) < 0.03


@pytest.mark.parametrize("scaled", [False, True])
def test_a_query_is_joined_to_the_training_rows_only_under_a_feature_map(scaled):
    sizes = []

    class Model(StockGP):
        def forward(self, x):
            sizes.append(x.shape[-2])
            return super().forward(x / x.amax(-2, keepdim=True) if scaled else x)

    model, x = Model(*wave_data(300), small_kernel()).eval(), 0.9 * torch.rand(7, 1, 2)
    torch.testing.assert_close(model(x).mean[:, 0], model(x[:, 0]).mean)
    assert sizes == ([300, 301, 307] if scaled else [300, 1, 7])
