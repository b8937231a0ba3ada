import gpytorch
import pytest
import qmcpy
import torch

from gpytorch_dignet import DigitalNetInducingPointKernel, DigitalShiftInvariantKernel
from tests.reference import StockGP, dense_posterior, marginal_likelihood, train, wave_data


def build(x, y, correction):
    base, net = DigitalShiftInvariantKernel(2), qmcpy.DigitalNetB2(2, seed=1)
    kernel = DigitalNetInducingPointKernel(base, net, 128, diagonal_correction=correction)
    return StockGP(x, y, gpytorch.kernels.ScaleKernel(kernel)).double()


@pytest.mark.parametrize("n", [100, 1200])
@pytest.mark.parametrize("correction", [False, True])
def test_matches_the_dense_formula(correction, n):
    x, y = wave_data(n, dtype=torch.float64)
    model, test_x = build(x, y, correction), torch.cat([x[:5], torch.rand(20, 2)])
    losses = train(model, 3)
    assert losses[-1] < losses[0]
    kernel, both = model.covar_module.base_kernel, torch.cat([x, test_x])
    cross = kernel.base_kernel(both, kernel.inducing_points).to_dense()
    joint = cross @ torch.linalg.solve(
        kernel.base_kernel(kernel.inducing_points).to_dense(), cross.T
    )
    joint = joint + correction * (kernel.base_kernel(both, diag=True) - joint.diagonal()).diag()
    constant = model.mean_module.constant
    expected = dense_posterior(
        model.covar_module.outputscale * joint, model.likelihood.noise, y - constant
    )
    found = model(test_x)
    torch.testing.assert_close(
        (marginal_likelihood(model), found.mean - constant, found.covariance_matrix), expected
    )


def test_fantasies_equal_a_refit():
    x, y = wave_data(130, dtype=torch.float64)
    model, test_x = build(x[:100], y[:100], True).eval(), torch.rand(9, 2).double()
    model(test_x)
    found, expected = (
        model.get_fantasy_model(x[100:], y[100:])(test_x),
        build(x, y, True).eval()(test_x),
    )
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))
