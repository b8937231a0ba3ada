import runpy

import gpytorch
import pytest
import qmcpy
import torch

from gpytorch_dignet import (
    DigitalNetInducingPointKernel,
    DigitalNetInterpolationKernel,
    DigitalShiftInvariantKernel,
)
from tests.reference import StockGP

TABLE = {
    "exact": ("0.0000000", "0.77553", "0.77553"),
    "FITC": ("0.0350715", "0.77347", "0.85278"),
    "W K W^T": ("0.0784214", "0.81923", "0.6094"),
}


@pytest.fixture(scope="module")
def example(pytestconfig):
    return runpy.run_path(str(pytestconfig.rootpath / "examples" / "reference_experiment.py"))


def to_its_last_digit(text):
    return pytest.approx(float(text), abs=10 ** (2 - len(text)))


def test_every_number_of_the_table(example):
    for name, result in example["run"]()[0].items():
        assert list(result.errors) == [to_its_last_digit(text) for text in TABLE[name]]


@pytest.mark.parametrize("name", TABLE)
def test_a_stock_model_gives_the_last_column(example, name):
    base, net = DigitalShiftInvariantKernel(ard_num_dims=2, order=2), qmcpy.DigitalNet(2, seed=11)
    kernel = {
        "exact": base,
        "FITC": DigitalNetInducingPointKernel(base, net=net, net_size=64, diagonal_correction=True),
        "W K W^T": DigitalNetInterpolationKernel(
            base, net=net, net_size=64, interpolation="nearest"
        ),
    }[name]
    x, truth = example["X"], example["peaks"](example["GRID"])
    model = StockGP(x, example["peaks"](x), kernel).double().eval()
    base.weights, model.likelihood.noise = 2**0.5 - 1, 1.0
    with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
        error = (model(example["GRID"]).mean - truth).norm() / truth.norm()
    assert error.item() == to_its_last_digit(TABLE[name][2])
