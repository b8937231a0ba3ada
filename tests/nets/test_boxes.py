import numpy as np
import pytest
import qmcpy
import torch
from scipy.stats import qmc

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel


def on_net(net, size, order=2, **kwargs):
    base = DigitalShiftInvariantKernel(order=order)
    return DigitalNetInterpolationKernel(
        base, net, size, interpolation="nearest", **kwargs
    ).double()


@pytest.mark.parametrize(
    ("d", "size", "options"),
    [
        (1, 32, {}),
        (2, 64, {"randomize": False}),
        (3, 256, {"randomize": "DS", "order": "GRAY"}),
        (2, 256, {"alpha": 2}),
        (4, 1 << 16, {}),
        (9, 1 << 14, {"randomize": "LMS"}),
    ],
)
def test_each_row_takes_the_net_point_of_its_box(d, size, options):
    kernel = on_net(qmcpy.DigitalNetB2(d, seed=3, **options), size)
    layout, points = kernel.geometry.layout, kernel.inducing_points
    boxes = torch.ones(d, dtype=torch.long)
    boxes[layout.columns[0, : layout.num_axes[0]]] = 2 ** torch.tensor(
        layout.digits[0, : layout.num_axes[0]]
    )
    index = np.ravel_multi_index((points * boxes).long().T.numpy(), boxes.tolist())
    assert np.array_equal(index, np.arange(size))
    chosen = points[torch.randint(size, (30,))]
    x = ((chosen * boxes).floor() + torch.rand(30, d, dtype=torch.float64)) / boxes
    torch.testing.assert_close(kernel(x).to_dense(), kernel.base_kernel(chosen).to_dense())


@pytest.mark.parametrize("order", [1, 2, 3, 4, "learned"])
def test_the_transform_diagonalises_the_gram_matrix(order):
    kernel = on_net(qmcpy.DigitalNetB2(3, seed=1), 128, order)
    gram = kernel.base_kernel(kernel.inducing_points).to_dense()
    torch.testing.assert_close(kernel.inducing_covariance().to_dense(), gram)


def test_one_lies_in_the_last_box():
    kernel = on_net(qmcpy.DigitalNetB2(1, seed=1), 16)
    matrix = kernel(torch.tensor([1.0, 0.99, 0.0]).double()).to_dense()
    assert matrix[0, 1] == matrix[0, 0] > matrix[0, 2]


def test_equivalent_arguments_give_the_same_net():
    first = on_net(qmcpy.DigitalNetB2(2, seed=np.int64(5)), np.int32(64))
    assert torch.equal(
        first.inducing_points, on_net(qmcpy.DigitalNetB2(2, seed=5), 64).inducing_points
    )
    assert on_net(qmc.Sobol(2, rng=0).random(64), None).inducing_points.shape == (64, 2)


@pytest.mark.parametrize(
    ("net", "size", "message"),
    [
        (qmcpy.DigitalNetB2(2, seed=1, randomize="NUS"), 64, "XOR structure"),
        (qmcpy.Lattice(2, seed=1), 64, "Lattice is not a digital net"),
        (qmcpy.Halton(2, seed=1), 64, "Halton is not a digital net"),
        (np.random.default_rng(0).random((64, 2)), None, "XOR structure"),
        (qmcpy.DigitalNetB2(2, seed=1), 100, "power of two"),
        (qmcpy.DigitalNetB2(2, seed=1), 1 << 40, "limited to"),
        (qmcpy.DigitalNetB2(2, seed=1, replications=2), 16, "replications"),
    ],
)
def test_refuses_what_is_not_a_net(net, size, message):
    with pytest.raises(ValueError, match=message):
        on_net(net, size)


def test_warns_when_a_column_is_never_split():
    with pytest.warns(UserWarning, match="unsplit"):
        on_net(qmcpy.DigitalNetB2(20, seed=1), 1024)
