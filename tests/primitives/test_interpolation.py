import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_dignet.primitives import interpolation
from gpytorch_dignet.primitives.layout import Layout, Net
from tests.reference import dense_weights

SHAPES = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=5), min_size=1, max_size=4)


def random_layout(shapes, linear=True):
    rng = np.random.default_rng(len(shapes))
    nets = [
        Net(
            rng.permutation(5)[: len(s)],
            s,
            np.eye(len(s), len(s) + 1) + rng.normal(0, 0.1, (len(s), len(s) + 1)),
            gain,
        )
        for s, gain in zip(shapes, [-1, 4, -1, 0], strict=False)
    ]
    return Layout.from_nets(nets, linear)


@given(SHAPES, st.booleans(), st.integers(1, 300), st.integers(1, 20))
def test_gather_and_scatter_are_w_and_its_transpose(shapes, linear, n, columns):
    layout, points = random_layout(shapes, linear), torch.rand(5, n, dtype=torch.float64)
    tables = torch.randn(layout.size, columns, dtype=torch.float64, requires_grad=True)
    values, matrix = torch.randn(n, columns, dtype=torch.float64), dense_weights(layout, points)
    gathered = interpolation.gather(layout, points, tables)
    torch.testing.assert_close(gathered, matrix @ tables)
    torch.testing.assert_close(torch.autograd.grad(gathered, tables, values)[0], matrix.T @ values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("linear", [True, False])
def test_compiled_forms_match_the_torch_forms(linear, dtype, torch_forms):
    layout = random_layout([[5, 4, 3], [2], [1, 1, 2, 1, 3]], linear)
    points = torch.rand(5, 140_000, dtype=torch.float64)
    points[:, :500] = points[:, :500].round(decimals=1)  # ties, and both ends
    tables, values = torch.randn(layout.size, 4, dtype=dtype), torch.randn(140_000, 4, dtype=dtype)

    def everything():
        return (
            interpolation.gather(layout, points, tables),
            interpolation.scatter(layout, points, values) / 1000,
            interpolation.entries(layout, points, points.flip(1), tables[:, 0].double()),
        )

    compiled = everything()
    torch_forms()
    torch.testing.assert_close(compiled, everything())


def test_linear_weights_reproduce_a_plane_up_to_the_edges():
    layout = Layout.from_nets([Net([0, 1], [3, 2])])
    knots = torch.cartesian_prod(torch.linspace(0, 1, 8), torch.linspace(0, 1, 4)).double()
    edges = torch.tensor([0, 2.0**-60, 0.25, 0.5, 1 - 2.0**-53, 1], dtype=torch.float64)
    x, slope = torch.cartesian_prod(edges, edges), torch.tensor([[2.0], [-3.0]]).double()
    torch.testing.assert_close(
        interpolation.gather(layout, x.T, knots @ slope), x @ slope, atol=1e-6, rtol=0
    )


def test_gradient_in_the_points():
    layout = random_layout([[2, 2], [1, 2, 1]])
    points = torch.rand(5, 6, dtype=torch.float64, requires_grad=True)
    tables = torch.randn(layout.size, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda p: interpolation.gather(layout, p, tables), points)
