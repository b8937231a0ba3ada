from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

from gpytorch_dignet import DigitalNetGPRegressor
from gpytorch_dignet.fitting.surface import Surface
from tests.reference import dense_kernel, dense_posterior


def sample(n, d=2, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((n, d))
    truth = np.sin(6 * x[:, 0]) * np.cos(4 * x[:, -1])
    return x, truth + noise * rng.normal(size=n), truth


@pytest.fixture(scope="module")
def fitted():
    return DigitalNetGPRegressor().fit(*sample(2000)[:2])


def test_predictions_are_accurate_and_calibrated(fitted):
    x, y, truth = sample(4000, seed=1)
    (mean, std), latent = (
        fitted.predict(x, return_std=True),
        fitted.predict(x, True, include_noise=False)[1],
    )
    assert np.std(mean - truth) < 0.035
    assert 0.93 < np.mean(abs(mean - y) < 1.96 * std) < 0.97
    assert np.mean(abs(mean - truth) < 1.96 * latent) > 0.9
    np.testing.assert_allclose(std**2 - latent**2, 0.01, rtol=0.12)


def test_is_the_posterior_of_its_gpytorch_model():
    x, y, _ = sample(1500, 4)
    regressor, test_x = DigitalNetGPRegressor(num_draws=400).fit(x, y), sample(200, 4, seed=1)[0]
    model, surface = regressor.to_gpytorch(), regressor.surfaces_[0]
    both = torch.cat([*model.train_inputs, regressor.encoder_(regressor._read(test_x))])
    _, mean, covariance = dense_posterior(
        dense_kernel(model.covar_module, both), model.likelihood.noise, model.train_targets
    )
    found, std = regressor.predict(test_x, return_std=True, include_noise=False)
    assert np.abs((found - surface.offset - surface.scale * mean.numpy()) / std).max() < 0.1
    assert np.median(np.abs(std / surface.scale / covariance.diag().sqrt().numpy() - 1)) < 0.05


def test_covariances_and_draws_agree_and_draws_are_functions(fitted):
    x = sample(30, seed=2)[0]
    mean, covariance = fitted.predict(x, return_cov=True, include_noise=False)
    draws = fitted.sample_y(x, 20_000, random_state=1)
    np.testing.assert_allclose(
        np.diag(fitted.predict(x, return_cov=True)[1]), fitted.predict(x, True)[1] ** 2
    )
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.05 * covariance.max())
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.002)
    np.testing.assert_allclose(
        fitted.sample_y(x[7:9], 3, random_state=1), draws[7:9, :3], atol=1e-7
    )


def test_chunks_and_threads_change_nothing(fitted):
    x = sample(150_000, seed=3)[0]
    with ThreadPoolExecutor(4) as pool:
        parts = list(
            pool.map(lambda part: fitted.predict(part, return_std=True), np.array_split(x, 9))
        )
    np.testing.assert_allclose(np.hstack(parts), fitted.predict(x, return_std=True), atol=1e-7)


def test_uncertainty_grows_outside_the_data(fitted):
    path = np.c_[np.r_[np.linspace(0.9, 1.5, 2000), 1e6], np.full(2001, 0.4)]
    mean, std = fitted.predict(path, return_std=True, include_noise=False)
    assert np.abs(np.diff(mean[:-1])).max() < 0.01
    assert std[-1] > std[-2] > 5 * std[0] and std[-1] > 0.4


@pytest.mark.parametrize("how", ["noise", "sample_weight"])
@pytest.mark.parametrize("d", [2, 4])
def test_unreliable_rows_are_discounted(how, d):
    x, y, _ = sample(1500, d, noise=0.03)
    variances = np.where(np.arange(1500) % 2, 25.0, 0.03**2)
    y = y + (np.arange(1500) % 2) * 5 * np.random.default_rng(1).normal(size=1500)
    model = DigitalNetGPRegressor().fit(
        x, y, **{how: variances if how == "noise" else 1 / variances}
    )
    test_x, _, truth = sample(500, d, seed=1)
    assert np.std(model.predict(test_x) - truth) < 0.04


@pytest.mark.parametrize("n", [20, 60, 200])
def test_few_rows_of_a_smooth_function(n):
    x, test_x = np.linspace(0, 1, n)[:, None], np.random.default_rng(0).random((300, 1))
    mean, std = DigitalNetGPRegressor().fit(x, np.sin(6 * x[:, 0])).predict(test_x, return_std=True)
    errors = mean - np.sin(6 * test_x[:, 0])
    assert errors.std() < 0.3 / n and np.mean(abs(errors) < 1.96 * std) > 0.93


@pytest.mark.parametrize("columns", [[11, 57], [3, 40, 96]])
def test_finds_a_pure_interaction_among_a_hundred_columns(columns):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (6000, 100))
    truth = x[:, columns].prod(1)
    model = DigitalNetGPRegressor().fit(
        x[:5000], (truth + 0.3 * truth.std() * rng.normal(size=6000))[:5000]
    )
    assert r2_score(truth[5000:], model.predict(x[5000:])) > 0.95


def test_several_targets_keep_their_own_noise():
    x, y, truth = sample(800)
    model = DigitalNetGPRegressor().fit(x, np.c_[y, 1e6 + 100 * truth])
    mean, std = model.predict(x[:5], return_std=True)
    assert mean.shape == std.shape == (5, 2) and model.sample_y(x[:5], 3).shape == (5, 2, 3)
    assert std[0, 0] > 0.08 and std[0, 1] < 2


def test_replicates_reveal_the_noise():
    x = np.repeat(np.arange(5.0), 300)[:, None]
    model = DigitalNetGPRegressor().fit(
        x, x[:, 0] ** 2 + np.random.default_rng(0).normal(size=1500)
    )
    np.testing.assert_allclose(model.predict([[2]], True)[1], 1, rtol=0.08)
    np.testing.assert_allclose(
        model.predict([[2]], True, include_noise=False)[1], 300**-0.5, rtol=0.3
    )


@pytest.mark.parametrize("n", [300, 1500])
def test_partial_fit_is_conditioning_on_all_rows(n):
    (x, y, _), test_x = sample(n), sample(100, seed=1)[0]
    model = DigitalNetGPRegressor().partial_fit(x[: n // 2], y[: n // 2])
    before = model.predict(test_x, True, include_noise=False)[1]
    mean, std = model.partial_fit(x[n // 2 :], y[n // 2 :]).predict(
        test_x, True, include_noise=False
    )
    gp, surface = model.to_gpytorch(), model.surfaces_[0]
    expected = gp(model.encoder_(model._read(test_x))).mean.detach().numpy()
    assert len(gp.train_targets) == n and std.mean() < 0.9 * before.mean()
    assert np.abs((mean - surface.offset - surface.scale * expected) / std).max() < 0.1


def test_a_failed_or_interrupted_refit_leaves_the_fit_usable(monkeypatch):
    x, y, _ = sample(100)
    model = DigitalNetGPRegressor().fit(x, y)
    before = model.predict(x)
    with pytest.raises(ValueError, match="infinity"):
        model.fit(np.full((5, 3), np.inf), np.arange(5))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Surface, "condition", interrupt)
    for refit in (model.fit, model.partial_fit):
        with pytest.raises(KeyboardInterrupt):
            refit(x[:50], -y[:50])
    assert (
        np.array_equal(model.predict(x), before) and len(model.to_gpytorch().train_targets) == 100
    )


@pytest.mark.parametrize("noise", [-1.0, np.nan, np.ones(3)])
def test_refuses_bad_noise(noise):
    with pytest.raises(ValueError, match="noise must"):
        DigitalNetGPRegressor().fit(*sample(10)[:2], noise=noise)


def test_pooling_noisy_rows_keeps_the_accuracy():
    x, y, _ = sample(200_000, noise=0.5)
    model, (test_x, _, truth) = DigitalNetGPRegressor(num_draws=63).fit(x, y), sample(500, seed=1)
    mean, std = model.predict(test_x, return_std=True, include_noise=False)
    assert len(model.to_gpytorch().train_targets) < 50_000
    assert np.mean(abs(mean - truth) < 1.96 * std) > 0.9 and np.std(mean - truth) < 0.02
    np.testing.assert_allclose(model.noise_variance_, 0.25, rtol=0.03)


def test_an_even_grid_is_not_taken_for_a_design():
    x = np.linspace(0, 1, 64)[:, None]
    assert not DigitalNetGPRegressor().fit(x, x[:, 0] ** 2).is_design_


def test_partial_fit_follows_rows_that_leave_the_range():
    x = np.linspace(0, 40, 600)[:, None]
    model = DigitalNetGPRegressor().partial_fit(x[:200], np.sin(x[:200, 0]))
    model.partial_fit(x[200:], np.sin(x[200:, 0]))
    assert np.abs(model.predict(x[:-1] + 0.03) - np.sin(x[:-1, 0] + 0.03)).max() < 0.01


@pytest.mark.parametrize(
    "options",
    [{"sample_weight": np.exp(-(np.arange(600.0) ** 3) / 1e6)}, {"noise": np.arange(600) % 3 // 2}],
)
def test_weights_that_underflow_and_noise_that_is_mostly_zero(options):
    (x, y, _), (test_x, _, truth) = sample(600, noise=0.01), sample(200, seed=1)
    assert np.std(DigitalNetGPRegressor().fit(x, y, **options).predict(test_x) - truth) < 0.08
