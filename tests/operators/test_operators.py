import gpytorch
import pytest
import torch
from linear_operator.operators import ConstantDiagLinearOperator, DiagLinearOperator

from gpytorch_dignet import ConvergenceError, DyadicLinearOperator, fwht
from gpytorch_dignet.operators.noisy_linear_operator import NoisyLinearOperator
from gpytorch_dignet.solver import system
from tests.reference import dense_features, small_kernel


def test_dyadic_operations_are_exact_far_above_the_cholesky_size():
    eigenvalues = torch.logspace(-6, 2, 1 << 16, dtype=torch.float64)
    operator, v = DyadicLinearOperator(fwht(eigenvalues) / 256), torch.randn(1 << 16, 2).double()
    root = operator.root_decomposition().root
    torch.testing.assert_close(operator.solve(operator @ v), v, atol=1e-6, rtol=0)
    torch.testing.assert_close(root @ (root.mT @ v), operator @ v)
    torch.testing.assert_close(operator.logdet(), eigenvalues.log().sum())


def test_dyadic_refusals():
    with pytest.raises(ValueError, match="power of two"):
        DyadicLinearOperator(torch.ones(6))
    with pytest.raises(torch.linalg.LinAlgError, match="not positive definite"):
        DyadicLinearOperator(torch.ones(4)).solve(torch.ones(4))


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
@pytest.mark.parametrize("d", [1, 2, 6])
def test_the_kernel_matrix_is_w_k_wt(d, interpolation):
    kernel = small_kernel(d, interpolation=interpolation).double()
    x = torch.rand(900, d, dtype=torch.float64) * 1.2 - 0.1
    features = dense_features(kernel.geometry, x)
    expected, operator = features * kernel.spectrum() @ features.T, kernel(x).evaluate_kernel()
    torch.testing.assert_close(operator.to_dense(), expected)
    torch.testing.assert_close(operator.diagonal(), expected.diagonal())
    torch.testing.assert_close(operator[:2, 5:8].to_dense(), expected[:2, 5:8])


def test_scaling_and_noise_keep_the_solver():
    operator = small_kernel()(torch.rand(10, 2)).evaluate_kernel()
    equal, unequal = (
        ConstantDiagLinearOperator(torch.ones(1), 10),
        DiagLinearOperator(torch.ones(3, 10)),
    )
    results = [
        operator * 2 + equal,
        (operator + unequal) * 2,
        operator.mul(torch.ones(3, 1, 1)) + unequal,
        operator.add_jitter().add_diagonal(torch.ones(10)),
        operator + equal + operator,
    ]
    assert [type(result) for result in results] == [NoisyLinearOperator] * 5


def test_iterative_solves_and_gradients_match_dense_ones():
    kernel, x = small_kernel().double(), torch.rand(1500, 2, dtype=torch.float64)
    noise, y = (0.01 + torch.rand(1500).double()).requires_grad_(), torch.randn(1500, 2).double()
    leaves = [*kernel.parameters(), noise]

    def outputs(solve, logdet):
        return (
            solve,
            torch.autograd.grad(solve[:9].sum(), leaves, retain_graph=True),
            torch.autograd.grad(logdet, leaves[:-1]),
        )

    operator = kernel(x).evaluate_kernel() + DiagLinearOperator(noise)
    found = outputs(operator.solve(y), operator.logdet())
    matrix = kernel(x).to_dense() + noise.diag()
    expected = outputs(torch.linalg.solve(matrix, y), matrix.logdet())
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-3, atol=2e-3)
    # A trace over some 200 directions, from 255 probes, has a standard error near sqrt(400 / 255).
    torch.testing.assert_close(found[2], expected[2], rtol=0, atol=3 * (400 / 255) ** 0.5)


def test_casts_leave_the_geometry_alone():
    operator = small_kernel()(torch.rand(20, 2)).evaluate_kernel()
    for cast in (operator.double(), operator.to(torch.float64), operator.double().float()):
        assert cast.geometry is operator.geometry
        torch.testing.assert_close(cast.to_dense().float(), operator.to_dense())


def test_an_unconverged_solve_is_an_error(monkeypatch):
    monkeypatch.setattr(system, "MAX_ITERATIONS", 1)
    monkeypatch.setattr(system, "_FLOAT32_PASS", 1)
    operator = small_kernel(6, 4096, 16)(torch.rand(1000, 6)).evaluate_kernel().add_jitter(1e-5)
    with pytest.raises(ConvergenceError, match="noise floor"):
        operator.solve(torch.randn(1000))
    with pytest.raises(ConvergenceError):
        operator.logdet()


def test_what_must_be_dense_is_refused_before_it_is_allocated():
    kernel, x = small_kernel(), torch.rand(400_000, 2)
    with pytest.raises(MemoryError, match="Keep it lazy"):
        kernel(x).to_dense()
    with pytest.raises(ValueError, match="product of kernels"):
        gpytorch.kernels.ProductKernel(kernel, small_kernel())(x[:50_000]).evaluate_kernel()
