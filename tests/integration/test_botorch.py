"""Importing BoTorch changes GPyTorch's global settings, so this runs in a process of its own."""

import subprocess
import sys

SCRIPT = """
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.kernels import ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_dignet import DigitalNetInterpolatedLinearOperator
from tests.reference import small_kernel

torch.manual_seed(0)
bounds, peak = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double(), torch.tensor([0.3, 0.6])


def fitted(n):
    x = torch.rand(n, 2).double()
    y = -(x - peak).square().sum(1, keepdim=True) + 0.01 * torch.randn(n, 1)
    model = SingleTaskGP(x, y, covar_module=ScaleKernel(small_kernel()))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model, x, y


def check_moves(acquisition, q):
    start = (peak + 0.15 * torch.tensor([[1.0, -1.0], [-1.0, 1.0]]))[None, :q].double()
    found, value = optimize_acqf(acquisition, bounds, q, 1, batch_initial_conditions=start)
    assert value > acquisition(start)
    assert (found - peak).norm(dim=1).min() < 0.15, found


model, x, y = fitted(40)
check_moves(LogExpectedImprovement(model, y.max()), 1)
check_moves(qLogNoisyExpectedImprovement(model, x), 2)
optimize_acqf(LogExpectedImprovement(model, y.max()), bounds, 1, num_restarts=2, raw_samples=64)

DigitalNetInterpolatedLinearOperator.to_dense = None
model, x, y = fitted(5000)
check_moves(LogExpectedImprovement(model, y.median()), 1)
"""


def test_fits_without_going_dense_and_optimises_an_acquisition(pytestconfig):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=pytestconfig.rootpath
    )
    assert result.returncode == 0, result.stderr


def test_importing_and_computing_change_no_global_setting():
    script = """
import sys, gpytorch, numpy, torch
torch.set_num_threads(1)
def state():
    settings = [getattr(gpytorch.settings, name) for name in gpytorch.settings.__all__]
    values = [(getattr(s, "_global_value", None), getattr(s, "_state", None)) for s in settings]
    random = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    return values, random, torch.get_num_threads(), torch.get_default_dtype()
before, log_prob = state(), gpytorch.distributions.MultivariateNormal.log_prob
import gpytorch_dignet
assert "qmcpy" not in sys.modules and gpytorch.distributions.MultivariateNormal.log_prob is log_prob
x = numpy.linspace(0, 1, 500)[:, None]
gpytorch_dignet.DigitalNetGPRegressor().fit(x, x[:, 0] ** 2).sample_y(x)
gpytorch_dignet.DigitalNetGPClassifier().fit(x, x[:, 0] > 0.3).predict(x)
assert state() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
