import gpytorch
import numpy as np
import pytest
import qmcpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_dignet import DigitalShiftInvariantKernel, fwht
from gpytorch_dignet.nets.spectrum import reverse_digits

ORDERS = [1, 2, 3, 4, "learned"]


@pytest.mark.parametrize("order", [1, 2, 3, 4, [1, 4, 2]])
def test_equals_qmcpy(order):
    x = np.floor(np.random.default_rng(0).random((40, 3)) * 2**32) / 2**32
    weights = np.array([0.3, 1.0, 2.0])
    oracle = qmcpy.KernelDigShiftInvar(
        3, t=32, alpha=np.broadcast_to(order, 3).copy(), lengthscales=weights
    )
    kernel = DigitalShiftInvariantKernel(ard_num_dims=3, order=order).double()
    kernel.weights = weights
    found = kernel(torch.tensor(x)).to_dense().detach()
    np.testing.assert_allclose(found, oracle(x[:, None], x[None]), atol=5e-7, rtol=0)


@pytest.mark.parametrize("order", ORDERS)
def test_values_are_the_series_of_the_coefficients(order):
    kernel = DigitalShiftInvariantKernel(order=order).double()
    coefficients = kernel.log_walsh_coefficients(1, 20)[0].exp()
    series = (fwht(coefficients) * 2**10)[reverse_digits(np.arange(0, 1 << 20, 4099), 20)]
    x = torch.arange(0, 1 << 20, 4099).double() / 2**20
    torch.testing.assert_close(kernel(x, x[:1]).to_dense()[:, 0], series, atol=3e-5, rtol=0)


def test_the_learned_spectrum_contains_order_one():
    learned, first = (DigitalShiftInvariantKernel(order=o).double() for o in ("learned", 1))
    learned.decay, learned.smoothness, learned.coupling = 2, 1e-15, 1
    x = torch.rand(30, 2, dtype=torch.float64)
    torch.testing.assert_close(learned(x).to_dense(), first(x).to_dense())


@given(
    st.sampled_from(ORDERS),
    st.lists(st.integers(0, 2**53 - 1), min_size=2, max_size=12),
    st.integers(0, 2**53 - 1),
)
def test_is_shift_invariant_and_positive_semidefinite(order, digits, shift):
    kernel, digits = DigitalShiftInvariantKernel(order=order).double(), torch.tensor(digits)
    matrix, shifted = (kernel(d.double() / 2**53).to_dense() for d in (digits, digits ^ shift))
    assert torch.equal(matrix, shifted)
    assert torch.linalg.eigvalsh(matrix)[0] > -1e-12


def test_one_lies_in_the_last_box():
    x = torch.tensor([1.0, 1 - 2.0**-53, 0.0], dtype=torch.float64)
    matrix = DigitalShiftInvariantKernel().double()(x).to_dense()
    assert matrix[0, 0] == matrix[0, 1] > matrix[0, 2]


def test_priors_and_constraints():
    prior, limits = gpytorch.priors.GammaPrior(20.0, 10.0), gpytorch.constraints.Interval(0.5, 9)
    kernel = DigitalShiftInvariantKernel(2, weights_prior=prior, weights_constraint=limits)
    kernel.sample_from_prior("weights_prior")
    assert ((kernel.weights > 0.5) & (kernel.weights < 9)).all()
    with pytest.raises(RuntimeError, match="out of"):
        kernel.weights = 10.0


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN"), (np.inf, "infinity"), (-1e-20, r"\[0, 1\]"), (1.5, "from_data")],
)
def test_refuses_inputs_outside_the_cube(value, message):
    with pytest.raises(ValueError, match=message):
        DigitalShiftInvariantKernel()(torch.tensor([0.5, value])).to_dense()


@pytest.mark.parametrize("order", [0, 5, 1.5, "learnt", []])
def test_refuses_other_orders(order):
    with pytest.raises(ValueError, match="order must be"):
        DigitalShiftInvariantKernel(order=order)
