from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gpytorch import Module
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.variational import DeltaVariationalDistribution, _VariationalStrategy
from linear_operator import LinearOperator
from linear_operator.operators import IdentityLinearOperator, MatmulLinearOperator
from torch import Tensor

from ..kernels.base import adopt_shapes
from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..operators.structure import as_covariance, is_structured, pick


class WhitenedMean(DeltaVariationalDistribution):
    """One whitened Walsh coefficient for each point of each net, and a precision for each site."""

    def __init__(self, size: int, num_sites: int, batch_shape: torch.Size) -> None:
        super().__init__(size, batch_shape)
        self.raw_site_precision = torch.nn.Parameter(torch.zeros(*batch_shape, num_sites))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        adopt_shapes(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)


class DigitalNetVariationalStrategy(_VariationalStrategy):
    r"""A variational posterior whose mean uses every point of the nets, for ``VariationalELBO``.

    The mean is :math:`W K_{UU}^{1/2} \mu`. The covariance is the prior's, conditioned on a few
    *sites* z with learned noise D: :math:`K - K_{xz} (K_{zz} + D)^{-1} K_{zx}`. Nothing is
    M x M, and a step costs O(batch + M log M) for each 16 sites, whatever the number of rows.

    Args:
        model: the ``ApproximateGP``. Its ``forward`` may pass inputs through a network first.
        covar_module: the model's kernel: nets, scaled or added together.
        inputs: training rows as the model receives them; the sites are drawn from these.
        num_sites: more give better variances, and slower steps.
        num_latents: if given, this many functions in one ``MultitaskMultivariateNormal``.
        seed: for the choice of sites.
    """

    def __init__(
        self,
        model: Module,
        covar_module: Kernel,
        inputs: Tensor,
        num_sites: int = 64,
        num_latents: int | None = None,
        seed: int = 0,
    ) -> None:
        kernels = [
            m for m in covar_module.modules() if isinstance(m, DigitalNetInterpolationKernel)
        ]
        if not kernels:
            raise ValueError("covar_module must hold a DigitalNetInterpolationKernel.")
        chosen = np.random.default_rng(seed).choice(len(inputs), min(num_sites, len(inputs)), False)
        batch = torch.Size([num_latents]) if num_latents else covar_module.batch_shape
        size = sum(kernel.geometry.layout.size for kernel in kernels)
        distribution = WhitenedMean(size, len(chosen), batch).to(inputs.device, covar_module.dtype)
        super().__init__(
            model, inputs[chosen].detach(), distribution, learn_inducing_locations=False
        )
        self.num_latents = num_latents
        self._site_covariance: list[Tensor] = []  # of the last training call, until the KL takes it

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._site_covariance = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_site_covariance": []}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        sites = state.get(f"{prefix}inducing_points", self.inducing_points)
        self.inducing_points: Tensor = self.inducing_points.new_empty(sites.shape).copy_(sites)
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def prior_distribution(self) -> MultivariateNormal:
        mean = torch.zeros_like(self._variational_distribution.variational_mean)
        identity = IdentityLinearOperator(mean.shape[-1], mean.shape[:-1], mean.dtype, mean.device)
        return MultivariateNormal(mean, identity)

    def _factor(self, site_covariance: Tensor) -> tuple[Tensor, Tensor]:
        """``D^-1/2``, and the Cholesky factor of ``I + D^-1/2 K_zz D^-1/2``, in float64."""
        # Counted in steps of two, since a site stands for many rows and has far to go.
        root = (2 * self._variational_distribution.raw_site_precision.double()).exp()
        scaled = root.unsqueeze(-1) * site_covariance * root.unsqueeze(-2)
        jitter = 1e-5 * scaled.diagonal(dim1=-2, dim2=-1)
        return root, torch.linalg.cholesky(scaled + torch.diag_embed(1 + jitter))

    def _mean(self, covariance: LinearOperator) -> Tensor:
        white = self._variational_distribution.variational_mean
        batch = torch.broadcast_shapes(covariance.batch_shape, white.shape[:-1])

        def evaluate(index: tuple[int, ...], columns: Tensor) -> Tensor:
            rows = as_covariance(covariance, [index])
            return rows.evaluate(rows.colour_(columns.T.to(covariance.dtype, copy=True))).T

        if not covariance.batch_shape:  # all latent functions share one pass
            return evaluate((), white.view(-1, white.shape[-1])).reshape(*batch, -1)
        parts = [evaluate(index, pick(white, index, 1)[None]) for index in np.ndindex(*batch)]
        return torch.cat(parts).view(*batch, -1)

    def forward(
        self, x: Tensor, inducing_points: Tensor, *_: Any, **kwargs: Any
    ) -> MultivariateNormal:
        count = len(inducing_points)
        sites = inducing_points.expand(
            *x.shape[: x.ndim - inducing_points.ndim], *inducing_points.shape
        )
        prior = self.model.forward(
            torch.cat([sites, x], dim=x.ndim - inducing_points.ndim), **kwargs
        )
        joint = prior.lazy_covariance_matrix.evaluate_kernel()
        if not is_structured(joint):
            raise ValueError("The model's covariance must be nets, scaled or added together.")
        cross, own = joint[..., :count].to_dense(), joint[..., count:, count:]
        root, factor = self._factor(cross[..., :count, :])
        self._site_covariance = [cross[..., :count, :]] if self.training else []
        scaled = root.unsqueeze(-1) * cross[..., count:, :].mT
        explained = torch.linalg.solve_triangular(factor, scaled, upper=False).to(cross.dtype)
        mean = prior.mean[..., count:] + self._mean(own)
        posterior = MultivariateNormal(mean, own + MatmulLinearOperator(-explained.mT, explained))
        return (
            MultitaskMultivariateNormal.from_batch_mvn(posterior) if self.num_latents else posterior
        )

    def __call__(self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any) -> Any:
        if prior:
            return self.model.forward(x, **kwargs)
        self.variational_params_initialized.fill_(1)  # the parameters start at the prior
        return Module.__call__(self, x, self.inducing_points, **kwargs)

    def kl_divergence(self) -> Tensor:
        if not self._site_covariance:
            self._site_covariance = [self.model.forward(self.inducing_points).covariance_matrix]
        factor = self._factor(self._site_covariance.pop())[1]
        logdet = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        trace = torch.cholesky_inverse(factor).diagonal(dim1=-2, dim2=-1).sum(-1) - factor.shape[-1]
        white = self._variational_distribution.variational_mean
        divergence = (white.square().sum(-1) + (logdet + trace).to(white.dtype)) / 2
        return divergence.sum(-1) if self.num_latents else divergence
