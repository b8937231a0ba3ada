import gpytorch
import numpy as np
import pytest
import qmcpy
import torch
from gpytorch.kernels import ScaleKernel
from scipy.stats import qmc

from gpytorch_dignet import (
    DigitalNetGeneralizedCrossValidation,
    DigitalNetLeaveOneOutLikelihood,
    DigitalShiftInvariantKernel,
)
from gpytorch_dignet.designs.recognition import find_design
from gpytorch_dignet.operators.design_linear_operator import DesignLinearOperator
from gpytorch_dignet.primitives import series
from tests.reference import StockGP, dense_posterior, marginal_likelihood, train, wave

SOURCES = {
    "qmcpy": lambda n: qmcpy.DigitalNetB2(3, seed=1)(n),
    "qmcpy, higher order": lambda n: qmcpy.DigitalNetB2(3, seed=1, alpha=2)(n),
    "scipy": lambda n: qmc.Sobol(3, rng=1).random(n),
    "scipy, plain": lambda n: qmc.Sobol(3, scramble=False).random(n),
    "torch": lambda n: torch.quasirandom.SobolEngine(3, scramble=True, seed=1).draw(n),
    "torch, plain": lambda n: torch.quasirandom.SobolEngine(3).draw(n),
}


@pytest.mark.parametrize("n", [16, 4096])
@pytest.mark.parametrize("source", SOURCES)
def test_nets_are_recognised_in_any_order_and_units(source, n):
    low, high = torch.tensor([[-3.3, 0.0, 1e3], [7.1, 1e-6, 1e4]], dtype=torch.float64)
    unit = torch.as_tensor(SOURCES[source](n))[torch.randperm(n)]
    in_units = DigitalShiftInvariantKernel(bounds=torch.stack([low, high], 1))(
        low + (high - low) * unit
    )
    assert isinstance(in_units.evaluate_kernel(), DesignLinearOperator)
    design = find_design(unit)
    assert (design.digits.T.double() / 2**53 - unit[design.order]).abs().max() < 1e-6


def test_other_points_are_not():
    net = qmc.Sobol(3, rng=1).random(256)
    moved, nested = net.copy(), qmcpy.DigitalNetB2(3, seed=1, randomize="NUS")(256)
    moved[17, 2] *= 0.999
    for x in (
        moved,
        nested,
        net[:255],
        net / 2,
        qmc.LatinHypercube(3, rng=0).random(256),
        qmcpy.Lattice(3, seed=1)(256),
    ):
        assert find_design(torch.tensor(x)) is None


def model_on_net(n, order, batch=()):
    x = torch.tensor(qmc.Sobol(3, rng=0).random(n))[torch.randperm(n)]
    kernel = ScaleKernel(DigitalShiftInvariantKernel(3, order), batch_shape=torch.Size(batch))
    return StockGP(x, wave(x) + 0.1 * torch.randn(*batch, n), kernel, batch_shape=batch).double()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("order", [2, "learned"])
def test_matches_dense_above_the_cholesky_size(order, batch):
    model, test_x = model_on_net(1024, order, batch), torch.rand(300, 3).double()
    train(model, 3, rate=0.5)
    both, constant = (
        torch.cat([*model.train_inputs, test_x]),
        model.mean_module.constant.unsqueeze(-1),
    )
    joint = model.covar_module.outputscale[
        ..., None, None
    ] * model.covar_module.base_kernel.evaluate(both, both)
    expected = dense_posterior(joint, model.likelihood.noise, model.train_targets - constant)
    found, value = model(test_x), marginal_likelihood(model)
    torch.testing.assert_close((value, found.mean - constant, found.covariance_matrix), expected)
    torch.testing.assert_close(found.variance, expected[2].diagonal(dim1=-2, dim2=-1))
    parameters = list(model.covar_module.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(v.sum(), parameters) for v in (value, expected[0]))
    )


def test_cross_validation_losses_match_dense():
    model = model_on_net(128, 3).train()
    output, y = model(*model.train_inputs), model.train_targets
    stock = gpytorch.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)
    torch.testing.assert_close(
        DigitalNetLeaveOneOutLikelihood(model.likelihood, model)(output, y), stock(output, y)
    )
    leftover = model.likelihood.noise * model.likelihood(output).covariance_matrix.inverse()
    gcv = (leftover @ y).square().mean() / leftover.diagonal().mean() ** 2
    loss = DigitalNetGeneralizedCrossValidation(model.likelihood, model)
    torch.testing.assert_close(loss(output, y), -gcv.log() / 2)
    with pytest.raises(ValueError, match="digital net"):
        loss(model.forward(torch.rand(128, 3).double()), y)


def test_a_quarter_of_a_million_rows_in_float32():
    model, test_x = model_on_net(1 << 18, "learned").float(), torch.rand(20, 3)
    assert np.isfinite(train(model, 2)).all()
    with torch.no_grad():
        found = model(test_x)
        assert ((found.mean - wave(test_x)).abs() < 0.1).all() and (found.stddev < 0.2).all()


def test_the_compiled_series_matches_the_torch_form(torch_forms):
    left, right = torch.randint(2**53, (4, 3)), torch.randint(2**53, (4, 5000))
    tables, grad = (
        torch.randn(4, 8, 256, 2).double().requires_grad_(),
        torch.randn(3, 5000).double(),
    )

    def both():
        values = series.products(left, right, tables)
        return values, torch.autograd.grad(values, tables, grad)

    compiled = both()
    torch_forms()
    torch.testing.assert_close(compiled, both())
