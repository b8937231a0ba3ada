import torch

from gpytorch_dignet.solver import landmarks
from gpytorch_dignet.solver.covariance import NetCovariance
from gpytorch_dignet.solver.ranks import Ranks
from gpytorch_dignet.solver.weight_space import WeightSpace, held_batches
from tests.reference import dense_kernel, dense_posterior, small_kernel


@torch.no_grad()
def test_draws_show_the_error_of_a_softened_solve(monkeypatch):
    monkeypatch.setattr(landmarks, "MAX_LANDMARKS", 60)
    kernel, x, n = small_kernel(2, 1024, 8), torch.rand(3000, 2).double(), 2500
    geometry, noise = kernel.geometry, torch.full((n,), 1e-4).double()
    prior = NetCovariance(geometry.layout, geometry.input_map(x), kernel.spectrum())
    train, test = (prior.take(rows) for rows in torch.arange(len(x)).split(n))
    truth = prior.evaluate(prior.colour_(torch.randn(prior.num_weights, 1).double()))[:, 0]
    y = truth[:n] + noise.sqrt() * torch.randn(n)
    space = WeightSpace(train, 1 / noise, n, 0, Ranks())
    solution = space.solve(held_batches(train.points, 1 / noise, y / noise), 0, (0.05, 0.05))
    values = test.evaluate(space.tables(solution)).double()
    error, variance = (values[:, 0] - truth[n:]).square().mean(), values[:, 1:].square().mean()
    least = dense_posterior(dense_kernel(kernel, x), noise, y)[2].diag().mean()
    assert not space.landmarks.is_exact
    assert abs(error / variance - 1) < 0.3
    assert 1.1 * least < variance < 4 * least
