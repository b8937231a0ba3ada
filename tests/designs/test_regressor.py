import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from scipy.stats import qmc

from gpytorch_dignet import DigitalNetExperiment, DigitalNetGPRegressor
from tests.designs.functions import (
    BOREHOLE_BOUNDS,
    GENZ,
    ISHIGAMI_BOUNDS,
    ISHIGAMI_FIRST,
    ISHIGAMI_TOTAL,
    borehole,
    genz_integral,
    ishigami,
)


def design(bounds, n, seed=0):
    return qmc.scale(qmc.Sobol(len(bounds), rng=seed).random(n), *np.transpose(bounds))


def scattered(bounds, n, seed=0):
    return np.random.default_rng(seed).uniform(*np.transpose(bounds), (n, len(bounds)))


def fit(function, bounds, x, **kwargs):
    return DigitalNetGPRegressor(bounds, **kwargs).fit(x, function(x))


@pytest.fixture(scope="module", params=["net", "scattered"])
def model(request):
    x = (
        design(ISHIGAMI_BOUNDS, 1 << 14)
        if request.param == "net"
        else scattered(ISHIGAMI_BOUNDS, 3000)
    )
    model = fit(ishigami, ISHIGAMI_BOUNDS, x)
    assert model.is_design_ == (request.param == "net")
    return model


def test_ishigami_indices(model):
    found = model.sobol_indices()
    for indices, (low, high), truth in (
        (found.first_order, found.first_order_interval, ISHIGAMI_FIRST),
        (found.total_order, found.total_order_interval, ISHIGAMI_TOTAL),
    ):
        np.testing.assert_allclose(indices, truth, atol=0.01)
        assert ((low <= truth) & (truth <= high) & (high - low < 0.03)).all()


def test_borehole_indices():
    uniforms = [scipy.stats.uniform(low, high - low) for low, high in BOREHOLE_BOUNDS]
    truth = scipy.stats.sobol_indices(
        func=lambda x: borehole(x.T), n=1 << 16, dists=uniforms, rng=0
    )
    found = fit(borehole, BOREHOLE_BOUNDS, design(BOREHOLE_BOUNDS, 1 << 14)).sobol_indices()
    np.testing.assert_allclose(
        [found.first_order, found.total_order], [truth.first_order, truth.total_order], atol=0.01
    )


@pytest.mark.parametrize("box", [ISHIGAMI_BOUNDS, [(0.3, 2.0), (-np.pi, np.pi), (-1.1, 0.2)]])
def test_averages_over_boxes(model, box):
    mean, std = model.average(box)
    assert abs(mean - ishigami(design(box, 1 << 20)).mean()) < 3.5 * std < 0.05


def test_main_effects_and_their_plot(model):
    effects = model.main_effects(num_slabs=8)
    a, b = (effects.centres[1] + sign * np.pi / 8 for sign in (-1, 1))
    truth = 3.5 - 1.75 * (np.sin(2 * b) - np.sin(2 * a)) / (b - a)
    assert (abs(effects.mean[1] - truth) < 4 * effects.std[1]).all() and effects.std.max() < 0.05
    matplotlib.use("Agg")
    effects.names[0] = r"$\notacommand$"
    figure = effects.plot()
    figure.canvas.draw()
    assert [axis.get_xlabel() for axis in figure.axes] == effects.names


@pytest.mark.parametrize("name", GENZ)
def test_intervals_for_the_average_cover_without_being_wide(name):
    cube = [(0, 1)] * 3
    mean, std = np.transpose(
        [fit(GENZ[name], None, design(cube, 256, seed)).average() for seed in range(20)]
    )
    errors = mean - genz_integral(name)
    assert np.mean(abs(errors) < 1.96 * std) >= 0.85
    assert np.median(std) < 10 * np.sqrt(np.mean(errors**2))


def test_predictions_are_the_dense_posterior_and_draws_follow_it():
    x, test_x = design(ISHIGAMI_BOUNDS, 256), scattered(ISHIGAMI_BOUNDS, 12)
    model = DigitalNetGPRegressor(ISHIGAMI_BOUNDS).fit(x, ishigami(x), noise=0.01)
    gp, surface = model.to_gpytorch(), model.surfaces_[0]
    both = torch.cat([*gp.train_inputs, model.encoder_(model._read(test_x))])
    joint = gp.covar_module(both).to_dense().detach() + 1e6  # an unknown constant mean
    gain = torch.linalg.solve(
        joint[:256, :256] + gp.likelihood.noise.item() * torch.eye(256), joint[:256, 256:]
    ).T
    mean, covariance = model.predict(test_x, return_cov=True, include_noise=False)
    np.testing.assert_allclose(
        mean, surface.offset + surface.scale * gain @ gp.train_targets, atol=1e-4
    )
    np.testing.assert_allclose(
        covariance, surface.scale**2 * (joint[256:, 256:] - gain @ joint[:256, 256:]), atol=1e-4
    )
    np.testing.assert_allclose(
        model.predict(test_x, True)[1] ** 2, np.diag(covariance) + model.noise_variance_
    )
    draws = model.sample_y(test_x, 400)
    np.testing.assert_allclose(draws.std(1), np.diag(covariance) ** 0.5, rtol=0.25)
    np.testing.assert_allclose(model.sample_y(test_x[3:5], 2), draws[3:5, :2])


@pytest.mark.parametrize("loss", ["marginal", "loo", "gcv"])
def test_several_noisy_outputs(loss):
    x, test_x = design(ISHIGAMI_BOUNDS, 2048), scattered(ISHIGAMI_BOUNDS, 500)

    def observe(x):
        return np.c_[ishigami(x), x[:, 0] + np.random.default_rng(len(x)).normal(size=len(x))]

    model = fit(observe, ISHIGAMI_BOUNDS, x, design_loss=loss)
    mean, std = model.predict(test_x, return_std=True)
    assert (np.mean(abs(mean - observe(test_x)) < 1.96 * std, axis=0) > 0.9).all()
    assert abs(model.noise_variance_[1] - 1) < 0.15 and model.sobol_indices().first_order.shape == (
        2,
        3,
    )


def test_partial_fit_and_saving(tmp_path):
    x, test_x = design(ISHIGAMI_BOUNDS, 512), scattered(ISHIGAMI_BOUNDS, 20)
    model = fit(ishigami, ISHIGAMI_BOUNDS, x[:256])
    before = model.average()[1]
    assert model.partial_fit(x[256:], ishigami(x[256:])).is_design_ and model.average()[1] < before
    model.save(tmp_path / "model")
    loaded = DigitalNetGPRegressor.load(tmp_path / "model")
    assert np.array_equal(loaded.predict(test_x, True), model.predict(test_x, True))
    assert loaded.average() == model.average()
    assert not model.partial_fit(test_x, ishigami(test_x)).is_design_


def test_rows_that_complete_a_design_are_averaged_over_its_cube():
    x = qmc.Sobol(2, rng=0).random(64)
    first = (x < 0.5).all(1)
    model = DigitalNetGPRegressor().fit(x[first], x[first].sum(1))
    model.partial_fit(x[~first], x[~first].sum(1))
    assert model.is_design_ and model.average() == model.average([(0, 1), (0, 1)])


def test_integrals_need_numeric_columns():
    frame = pd.DataFrame({"a": np.arange(20.0), "b": ["x", "y"] * 10})
    with pytest.raises(ValueError, match="numeric columns"):
        DigitalNetGPRegressor().fit(frame, frame.a).average()


def test_an_experiment_doubles_and_forecasts_its_error():
    experiment, test_x = DigitalNetExperiment(ISHIGAMI_BOUNDS), scattered(ISHIGAMI_BOUNDS, 1000)
    experiment.tell(ishigami(experiment.ask(1024)))
    forecast, x = experiment.forecast(4096), experiment.ask(4096)
    with pytest.raises(ValueError, match="3072 points"):
        experiment.tell(np.zeros(5))
    model = experiment.tell(ishigami(x))
    assert model.is_design_ and len(experiment.x) == 4096 == len(experiment.ask())
    assert 1 / 3 < forecast.average_std / model.average()[1] < 3
    assert 1 / 2 < forecast.prediction_rmse / np.std(model.predict(test_x) - ishigami(test_x)) < 2
    with pytest.raises(ValueError, match="power of two"):
        experiment.ask(5000)
