import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_dignet import fwht
from gpytorch_dignet.primitives.hadamard import transform_tables

DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("digits", range(12))
def test_is_the_orthonormal_hadamard_matrix(digits, dtype):
    x = torch.randn(3, 1 << digits, dtype=dtype)
    matrix = torch.tensor(scipy.linalg.hadamard(1 << digits, float)) * 2 ** (-digits / 2)
    torch.testing.assert_close(fwht(x), (x.double() @ matrix).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1 << 19,), (3, 1 << 17), (4099, 64), (5, 1 << 15)])
def test_threaded_sizes_match_the_torch_form(shape, dtype, torch_forms):
    x = torch.randn(shape, dtype=dtype)
    compiled = fwht(x)
    torch_forms()
    torch.testing.assert_close(compiled, fwht(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 4, 16])
def test_tables_of_mixed_sizes_match_the_torch_form(width, dtype, torch_forms):
    starts = np.cumsum([0, 1 << 15, 2, 64, 8, 1 << 11, 16])
    tables = torch.randint(-3, 4, (starts[-1], width)).to(dtype)
    compiled = transform_tables(tables, starts)
    torch_forms()
    assert torch.equal(compiled, transform_tables(tables, starts))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.data())
def test_is_its_own_inverse_along_any_dimension(digits, data):
    dim = data.draw(st.integers(-len(digits), len(digits) - 1))
    x = torch.randn([1 << count for count in digits], dtype=torch.float64).transpose(0, -1)
    before = x.clone()
    torch.testing.assert_close(fwht(fwht(x, dim), dim), before)
    assert torch.equal(x, before)


def test_is_twice_differentiable():
    x = torch.randn(8, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: fwht(x, 0), x)
    assert torch.autograd.gradgradcheck(lambda x: fwht(x, 0), x)


def test_takes_integers_complex_numbers_and_empty_batches():
    assert fwht(torch.tensor([1, 1, 0, 0])).tolist() == [1, 0, 1, 0]
    assert fwht(torch.tensor([1j, 1j, 0, 0])).tolist() == [1j, 0, 1j, 0]
    assert fwht(torch.empty(0, 8)).shape == (0, 8)


@pytest.mark.parametrize("size", [0, 3, 12])
def test_refuses_other_lengths(size):
    with pytest.raises(ValueError, match="power of two"):
        fwht(torch.zeros(size))
