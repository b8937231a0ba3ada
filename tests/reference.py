"""Dense float64 references, which share no code with the fast paths, and small data sets."""

import copy
import math

import gpytorch
import numpy as np
import scipy.linalg
import torch

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel


def dense_weights(layout, points):
    """W, one row at a time, by walking from a box's first corner to its last."""
    points = points.detach().numpy()
    matrix = np.zeros((points.shape[1], layout.size))
    for r, k in enumerate(layout.num_axes):
        shape = 2 ** layout.digits[r, :k]
        extent, placement = shape - layout.linear, layout.placements[r, :k]
        places = (placement[:, :k] @ points[layout.columns[r, :k]] + placement[:, -1:]).clip(0, 1)
        gains = points[layout.gains[r]] if layout.gains[r] >= 0 else np.ones(points.shape[1])
        for row, place, gain in zip(matrix, places.T * extent, gains, strict=True):
            corner, above = np.minimum(place.astype(int), extent - 1), 1.0
            fraction = place - corner
            for axis in np.argsort(-fraction) if layout.linear else []:
                row[layout.starts[r] + np.ravel_multi_index(corner, shape)] += gain * (
                    above - fraction[axis]
                )
                corner[axis], above = corner[axis] + 1, fraction[axis]
            row[layout.starts[r] + np.ravel_multi_index(corner, shape)] += gain * above
    return torch.tensor(matrix)


def dense_features(geometry, x):
    """W H, whose columns have the spectrum as their prior variances."""
    sizes = np.diff(geometry.layout.starts).tolist()
    blocks = dense_weights(geometry.layout, geometry.input_map(x)).split(sizes, dim=1)
    return torch.cat(
        [b @ torch.tensor(scipy.linalg.hadamard(b.shape[1], float)) for b in blocks], 1
    )


def dense_kernel(kernel, x1, x2=None):
    """Any kernel's matrix in float64. The tests of the operator check this against the above."""
    kernel, x2 = copy.deepcopy(kernel).double(), x1 if x2 is None else x2
    with torch.no_grad():
        return kernel(x1.double(), x2.double()).to_dense()


def dense_posterior(joint, noise, residual):
    """Return the log marginal likelihood per row, and the other rows' mean and covariance."""
    n, residual = residual.shape[-1], residual.detach().double().unsqueeze(-1)
    noise = noise.detach().double().expand(residual.shape[:-1])
    factor = torch.linalg.cholesky(joint[..., :n, :n] + torch.diag_embed(noise))
    white = torch.linalg.solve_triangular(factor, residual, upper=False)
    cross = torch.linalg.solve_triangular(factor, joint[..., :n, n:], upper=False)
    logdet = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    likelihood = -(white.square().sum((-2, -1)) + logdet + n * math.log(2 * math.pi)) / (2 * n)
    return likelihood, (cross.mT @ white).squeeze(-1), joint[..., n:, n:] - cross.mT @ cross


def assert_posterior_close(mean, variance, true_mean, true_variance):
    """The accuracy that the package promises."""
    std = true_variance.sqrt()
    errors = (variance.double().sqrt() / std - 1).abs()
    assert ((mean - true_mean).abs() / std).max() < 0.1
    assert errors.median() < 0.05
    assert errors.quantile(0.99) < 0.25


def small_kernel(num_dims=2, net_size=256, num_nets=6, bounds=None, **kwargs):
    base = DigitalShiftInvariantKernel(num_dims, "learned", batch_shape=kwargs.get("batch_shape"))
    return DigitalNetInterpolationKernel(
        base, None, net_size, num_nets=num_nets, bounds=bounds, **kwargs
    )


def wave(x):
    return torch.sin(6 * x[..., 0]) * torch.cos(4 * x[..., -1])


def wave_data(n, d=2, noise=0.1, dtype=torch.float32):
    x = torch.rand(n, d, dtype=dtype)
    return x, wave(x) + noise * torch.randn(n, dtype=dtype)


class StockGP(gpytorch.models.ExactGP):
    """The model of GPyTorch's tutorials."""

    def __init__(self, x, y, kernel, likelihood=None, batch_shape=()):
        super().__init__(
            x,
            y,
            likelihood
            or gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size(batch_shape)),
        )
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=torch.Size(batch_shape))
        self.covar_module = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def marginal_likelihood(model):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    return mll(model(*model.train_inputs), model.train_targets)


def adam(parameters, loss, steps, rate=0.1):
    optimiser, losses = torch.optim.Adam(parameters, lr=rate), []
    for _ in range(steps):
        optimiser.zero_grad()
        value = loss()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


def train(model, steps, rate=0.1):
    losses = adam(model.parameters(), lambda: -marginal_likelihood(model).sum(), steps, rate)
    model.eval()
    return losses


def check_against_dense(model, test_x):
    """Compare a stock model's likelihood and predictions with a Cholesky solve."""
    (x,), constant = model.train_inputs, model.mean_module.constant.detach().unsqueeze(-1)
    joint = dense_kernel(model.covar_module, torch.cat([x, test_x], dim=-2))
    likelihood, mean, covariance = dense_posterior(
        joint, model.likelihood.noise, model.train_targets - constant
    )
    assert (marginal_likelihood(model) - likelihood).abs().max() < 0.005
    with torch.no_grad():
        found = model.eval()(test_x)
        variance = found.lazy_covariance_matrix.diagonal()
    assert_posterior_close(
        found.mean - constant, variance, mean, covariance.diagonal(dim1=-2, dim2=-1)
    )


def blobs(n, classes=3, spread=0.7):
    labels = torch.arange(n) % classes
    angles = 2 * math.pi * labels / classes
    return 3 * torch.stack([angles.cos(), angles.sin()], 1) + spread * torch.randn(n, 2), labels
