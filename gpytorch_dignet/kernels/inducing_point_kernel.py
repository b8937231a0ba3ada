from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from linear_operator.operators import (
    DiagLinearOperator,
    LowRankRootLinearOperator,
    MatmulLinearOperator,
    RootLinearOperator,
)
from torch import Tensor

from .. import limits
from ..nets import construction
from ..primitives.hadamard import fwht
from .base import check_inputs
from .net_kernel import NetKernel
from .prediction_strategy import RebuildingStrategy


class DigitalNetInducingPointKernel(NetKernel):
    r"""The subset of regressors (SoR) or FITC on one digital net.

    .. math:: Q = K_{XU} K_{UU}^{-1} K_{UX}

    The transform gives :math:`K_{UU}^{-1}`, but :math:`K_{XU}` is dense: a training step costs
    O(n M^2) time and O(n M) memory, which suits nets of up to a few thousand points.

    Args:
        base_kernel: a :class:`DigitalShiftInvariantKernel`.
        net: a ``qmcpy.DigitalNetB2``, or the points of a base-2 digital net.
        net_size: its number of points, a power of two.
        diagonal_correction: FITC if true, which restores the base kernel's diagonal in training
            mode and in an ``ExactGP``'s predictions; otherwise SoR.
        bounds: ``(low, high)`` for each column; by default the unit cube. Inputs must lie within.
    """

    def __init__(
        self,
        base_kernel: Kernel,
        net: Any,
        net_size: int | None = None,
        diagonal_correction: bool = True,
        *,
        bounds: Any = None,
        **kwargs: Any,
    ) -> None:
        geometry = construction.from_net(net, net_size, bounds, base_kernel.ard_num_dims, False)
        super().__init__(base_kernel, geometry, **kwargs)
        self.diagonal_correction = diagonal_correction
        self.base_kernel = self.base_kernel.expand_batch(self.batch_shape)

    def __getitem__(self, index: Any) -> Kernel:
        kernel = super().__getitem__(index)
        kernel.batch_shape = kernel.base_kernel.batch_shape  # upstream reads it off own parameters
        return kernel

    def _root(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``K_XU K_UU^-1/2`` and the variance that it leaves out."""
        check_inputs(x, self.geometry.input_map.num_dims)
        net = self.inducing_points
        remedy = "Use a smaller net, or DigitalNetInterpolationKernel."
        limits.require_memory(64 * x.numel() * len(net), "The cross-covariance K_XU", remedy)
        warped = self.geometry.input_map.warp(x.reshape(-1, x.shape[-1]).T.double())
        unit = warped.T.reshape(x.shape)
        eigenvalues = len(net) * self.net_spectrum()
        root = fwht(self.base_kernel.evaluate(unit, net)) * eigenvalues.rsqrt().unsqueeze(-2)
        rest = self.base_kernel.evaluate(unit, unit, diag=True) - root.square().sum(-1)
        dtype = torch.promote_types(self.dtype, x.dtype)
        return root.to(dtype), rest.clamp_min(0).to(dtype)

    def _forward(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor | LinearOperator:
        root, rest = self._root(x1)
        if not torch.equal(x1, x2):
            other = self._root(x2)[0]
            return (root * other).sum(-1) if diag else MatmulLinearOperator(root, other.mT)
        covariance = LowRankRootLinearOperator(root)
        if self.diagonal_correction and self.training:
            covariance = covariance + DiagLinearOperator(rest)
        return covariance.diagonal() if diag else covariance

    def prediction_strategy(self, *args: Any, **kwargs: Any) -> InducingPointPredictionStrategy:
        return InducingPointPredictionStrategy(*args, **kwargs)


class InducingPointPredictionStrategy(RebuildingStrategy):
    """Bayesian linear regression on the root's M features, in float64."""

    def _rest(self, root: Tensor) -> Tensor:
        """FITC's diagonal. The base kernel has the same variance everywhere."""
        return (self._prior_variance - root.square().sum(-1)).clamp_min(0)

    @cached_property
    def _train_root(self) -> Tensor:
        covariance = self.train_prior_dist.lazy_covariance_matrix.evaluate_kernel()
        return covariance.root.to_dense().detach().double()

    @cached_property
    def _prior_variance(self) -> Tensor:
        lazy = self.train_prior_dist.lazy_covariance_matrix
        kernel = next(
            m for m in lazy.kernel.modules() if isinstance(m, DigitalNetInducingPointKernel)
        )
        root, rest = (part.detach().double() for part in kernel._root(lazy.x1[..., :1, :]))
        scale = self._train_root[..., :1, :].square().sum(-1) / root.square().sum(-1)
        return scale * (root.square().sum(-1) + rest) * kernel.diagonal_correction

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor]:
        """The mean of the features' weights, and the Cholesky factor of their precision."""
        root, prior = self._train_root, self.train_prior_dist
        noise = self.likelihood._shaped_noise_covar(prior.mean.shape, self.train_inputs).diagonal()
        weighted = root.mT / (noise.detach() + self._rest(root)).unsqueeze(-2)
        factor = torch.linalg.cholesky(weighted @ root + torch.eye(root.shape[-1]).to(root))
        residual = (self.train_labels - prior.mean).detach().double().unsqueeze(-1)
        return torch.cholesky_solve(weighted @ residual, factor), factor

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> Any:
        fantasy = super().get_fantasy_strategy(*args, **kwargs)
        fantasy._prior_variance = self._prior_variance
        return fantasy

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        root, (mean, factor) = test_test_covar.root.to_dense().double(), self._weights
        spread = torch.linalg.solve_triangular(factor.mT, root, upper=True, left=False)
        covariance = RootLinearOperator(spread.to(test_mean))
        rest = DiagLinearOperator(self._rest(root).to(test_mean))
        return test_mean + (root @ mean).squeeze(-1).to(test_mean), covariance + rest
