import gpytorch
import numpy as np
import pytest
import torch

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel
from tests.reference import StockGP, dense_kernel, small_kernel, train, wave, wave_data

from_data = DigitalNetInterpolationKernel.from_data


@pytest.mark.parametrize(
    "base",
    [gpytorch.kernels.RBFKernel(), gpytorch.kernels.ScaleKernel(DigitalShiftInvariantKernel())],
)
def test_refuses_a_base_kernel_that_is_not_dsi(base):
    with pytest.raises(ValueError, match="Use DigitalShiftInvariantKernel"):
        DigitalNetInterpolationKernel(base, num_dims=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "num_dims or bounds"),
        ({"num_dims": 2, "net_size": 1000}, "power of two"),
        ({"num_dims": 2, "interpolation": "cubic"}, "'linear' or 'nearest'"),
        ({"num_dims": 3, "bounds": [(0, 1)]}, "for each column"),
        ({"bounds": [(1, 1)]}, "low < high"),
        ({"num_dims": 10**5}, "columns"),
        ({"num_dims": 2, "num_nets": 0}, "num_nets"),
    ],
)
def test_refuses_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        DigitalNetInterpolationKernel(DigitalShiftInvariantKernel(), **options)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_refuses_values_that_are_not_finite(value, message):
    x = torch.rand(20, 2)
    bad = x.clone()
    bad[3, 1] = value
    for call in (
        lambda: small_kernel()(bad).evaluate_kernel(),
        lambda: from_data(bad),
        lambda: from_data(x, bad[:, 1]),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_warns_when_the_nets_miss_a_column():
    with pytest.warns(UserWarning, match="unsplit"):
        small_kernel(20, num_nets=1)


def test_refuses_a_wrong_width():
    with pytest.raises(ValueError, match="built for 2 columns"):
        small_kernel()(torch.rand(4, 3)).evaluate_kernel()


@pytest.mark.parametrize("d", [1, 5, 20])
@pytest.mark.parametrize("n", [1, 5, 1000])
@pytest.mark.parametrize("targets", [True, False])
def test_the_default_always_runs(n, d, targets):
    x, y = wave_data(n, d)
    model = StockGP(x, y, from_data(x, y if targets else None))
    train(model, 1)
    assert model(torch.rand(3, d)).stddev.isfinite().all()


@pytest.mark.parametrize("constant", [slice(1), slice(None)])
@pytest.mark.parametrize("d", [2, 5])
def test_constant_columns_fit(d, constant):
    x, y = wave_data(300, d)
    x[:, constant] = 7.0
    model = StockGP(x, y, from_data(x, y))
    assert np.isfinite(train(model, 2)).all()
    assert model(x[:3]).mean.isfinite().all()


@pytest.mark.parametrize("d", [2, 5])
def test_from_data_is_blind_to_units_and_leaves_global_state_alone(d):
    x, y = wave_data(150, d, dtype=torch.float64)
    state, scaled = torch.get_rng_state(), x * torch.logspace(-6, 6, d).double() + 1e3
    plain, other = from_data(x, y), from_data(scaled, 10 * y - 5)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(
        dense_kernel(other, scaled) / 100, dense_kernel(plain, x), rtol=0, atol=0.01
    )


def test_float32_keeps_the_geometry_exact():
    x = 1e9 + torch.rand(50, 2, dtype=torch.float64)
    kernel = from_data(x)
    torch.testing.assert_close(
        dense_kernel(kernel, x), dense_kernel(kernel.float(), x), atol=1e-6, rtol=0
    )


def test_from_data_takes_active_dims_and_a_batch_shape():
    x, y = wave_data(100, 4)
    kernel = from_data(x, y, active_dims=[0, 3], batch_shape=[3])
    torch.testing.assert_close(
        dense_kernel(kernel, x)[1], dense_kernel(from_data(x[:, ::3], y), x[:, ::3])
    )


def test_a_state_dict_loads_whatever_the_layout():
    x, y = wave_data(300, 5)
    model, test_x = StockGP(x, y, gpytorch.kernels.ScaleKernel(from_data(x, y))), torch.rand(9, 5)
    train(model, 2)
    blank = DigitalNetInterpolationKernel(DigitalShiftInvariantKernel(), num_dims=5, seed=9)
    new = StockGP(None, None, gpytorch.kernels.ScaleKernel(blank))
    new.load_state_dict(model.state_dict())
    new.set_train_data(x, y, strict=False)
    assert torch.equal(new.eval()(test_x).mean, model(test_x).mean)

    saved, before = {k: v.clone() for k, v in new.state_dict().items()}, new(test_x).variance
    train(new, 2)
    assert not torch.equal(new(test_x).variance, before)
    new.load_state_dict(saved)
    assert torch.equal(new(test_x).variance, before)


def test_one_changed_line_learns_columns_of_very_different_scales():
    x, y = wave_data(2500, 3)
    scales, test_x = torch.tensor([1e-3, 1.0, 1e4]), torch.rand(500, 3)
    model = StockGP(x * scales, y, gpytorch.kernels.ScaleKernel(from_data(x * scales, y)))
    train(model, 15, rate=0.3)
    assert (model(test_x * scales).mean - wave(test_x)).square().mean().sqrt() < 0.04
