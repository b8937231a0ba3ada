import pytest
import torch
from gpytorch.kernels import ScaleKernel

from gpytorch_dignet import DigitalNetDirichletGP, DigitalNetGP
from tests.reference import blobs, check_against_dense, small_kernel, train, wave, wave_data


def test_regression_in_one_line():
    x, y = wave_data(1000)
    model, test_x = DigitalNetGP(x, y + 50), torch.rand(200, 2)
    train(model, 15, rate=0.4)
    assert (model(test_x).mean - 50 - wave(test_x)).square().mean().sqrt() < 0.05


@pytest.mark.parametrize("n", [300, 1200])
def test_dirichlet_classes_are_a_batch_on_the_fast_solver(n):
    (x, labels), (test_x, test_labels) = blobs(n), blobs(300)
    kernel = ScaleKernel(small_kernel(bounds=[(-7, 7)] * 2), batch_shape=torch.Size([3]))
    model = DigitalNetDirichletGP(x, labels, kernel)
    train(model, 3, rate=0.5)
    check_against_dense(model, test_x)
    assert (model.predict_proba(test_x).argmax(1) == test_labels).float().mean() > 0.95
    with pytest.raises(NotImplementedError, match="not supported"):
        model.get_fantasy_model(x[:5], labels[:5])
