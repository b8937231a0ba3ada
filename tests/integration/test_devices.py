"""Whole fits on the torch forms of the primitives: on the CPU, and on a GPU if there is one."""

import numpy as np
import pytest
import torch
from scipy.stats import qmc
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_dignet import DigitalNetGPClassifier, DigitalNetGPRegressor
from gpytorch_dignet.data import training_set
from gpytorch_dignet.solver.covariance import NetCovariance
from gpytorch_dignet.solver.system import IterativeSystem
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


@DEVICES
def test_many_rows_fit_on_the_device(device, torch_forms, monkeypatch):
    torch_forms()
    monkeypatch.setattr(training_set, "SAMPLE_ROWS", 150)
    x, y = wave_data(400)
    options = {"device": device, "layout": "table"}
    assert DigitalNetGPRegressor(**options).fit(x, y).score(x, wave(x)) > 0.95
    assert DigitalNetGPClassifier(**options).fit(x, y > 0).score(x, wave(x) > 0) > 0.9


class Transfers(TorchDispatchMode):
    """Records the operations that would copy between a device and the host."""

    KINDS = "_local_scalar_dense", "nonzero", "lift_fresh", "linalg_pinv", "_linalg_eigh", "check"

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.found += [kind for kind in self.KINDS if kind in function.__name__]
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def test_the_solvers_loop_reads_one_flag_in_eight_steps(torch_forms, monkeypatch):
    monkeypatch.setattr("gpytorch_dignet.solver.system._RESCUE_STEPS", 0)
    kernel, (x, y) = small_kernel(), wave_data(900)
    prior = NetCovariance(kernel.geometry.layout, kernel.geometry.input_map(x), kernel.spectrum())
    system, rhs = IterativeSystem(prior, torch.full((900,), 1e-3)), y.unsqueeze(1)
    torch_forms()
    counts = []
    for steps in (1, 7, 16):
        with Transfers() as transfers:
            system.improve(rhs, torch.zeros_like(rhs), 0, steps)
        counts.append(len(transfers.found))
    assert counts[1] == 1 and counts[2] == 3  # one read asks whether the start is zero
