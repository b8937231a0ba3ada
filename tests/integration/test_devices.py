"""Whole fits on the torch forms of the primitives: on the CPU, and on a GPU if there is one."""

import numpy as np
import pytest
import torch
from scipy.stats import qmc

from gpytorch_dignet import DigitalNetGPClassifier, DigitalNetGPRegressor
from tests.reference import StockGP, marginal_likelihood, small_kernel, wave, wave_data

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])


@DEVICES
def test_a_model_moves_to_the_device(device, torch_forms):
    model, x = StockGP(*wave_data(900), small_kernel()), torch.rand(20, 2)
    expected = marginal_likelihood(model), model.eval()(x).mean
    torch_forms()
    model.to(device)
    found = marginal_likelihood(model), model.eval()(x.to(device)).mean
    torch.testing.assert_close(found, expected, atol=0.005, rtol=0, check_device=False)
    found[0].backward()
    assert all(parameter.grad.device.type == device for parameter in model.parameters())


@DEVICES
def test_the_estimators_fit_on_the_device(device, torch_forms):
    torch_forms()
    (x, y), net = wave_data(450), torch.tensor(qmc.Sobol(2, rng=0).random(1024))
    for rows, targets in (x, y), (net, wave(net)):
        mean = DigitalNetGPRegressor(device=device, num_draws=4).fit(rows, targets).predict(x)
        assert np.std(mean - wave(x).numpy()) < 0.07
    assert (
        DigitalNetGPClassifier(device=device, num_draws=4).fit(x, y > 0).score(x, wave(x) > 0) > 0.9
    )
