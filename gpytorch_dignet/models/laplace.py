from __future__ import annotations

import math
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import GP
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import KroneckerProductLinearOperator
from torch import Tensor

from .. import settings
from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..likelihoods.links import as_labels, get_link
from ..operators.noisy_linear_operator import max_dense_size
from ..operators.posterior_linear_operator import PosteriorLinearOperator
from ..operators.structure import as_covariance, is_structured
from ..solver.laplace import MAX_PRIOR_VARIANCE, Laplace
from ..solver.posterior import Posterior, around

_CHUNK = 2048


class DigitalNetLaplaceGP(GP):
    """GP classification by the Laplace approximation, with the mode found by Newton-Raphson.

    Train it by minimising :meth:`loss`. In eval mode, a call gives the latent posterior.

    Args:
        train_x: the rows, (n, d).
        labels: 0 to C - 1, booleans or signs.
        covar_module: nets, scaled or added to other nets or a linear kernel, without a batch
            shape; the classes of a softmax share it. By default, the kernel of ``from_data``.
        mean_module: by default, a constant for each latent function.
        link: ``"logistic"``, ``"probit"`` or ``"softmax"``; by default the first for two classes.
    """

    def __init__(
        self,
        train_x: Tensor,
        labels: Tensor,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        link: str | None = None,
    ) -> None:
        super().__init__()
        train_x, labels = train_x.unsqueeze(-1) if train_x.ndim == 1 else train_x, as_labels(labels)
        if len(labels) != len(train_x):
            raise ValueError(f"There are {len(labels)} labels for {len(train_x)} rows.")
        if covar_module is None:
            covar_module = ScaleKernel(DigitalNetInterpolationKernel.from_data(train_x, labels))
        self.register_buffer("train_x", train_x, persistent=False)
        self.register_buffer("counts", torch.nn.functional.one_hot(labels), persistent=False)
        self.link = get_link(link, self.counts.shape[1])
        self.num_latents = self.link.num_latents(self.counts.shape[1])
        self.mean_module = mean_module or ConstantMean(batch_shape=torch.Size([self.num_latents]))
        self.covar_module = covar_module
        self.to(train_x)
        self._start: Tensor | None = None
        self._posterior: tuple[Tensor, Posterior] | None = None

    def _clear_cache(self) -> None:
        self._posterior = None

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def _prior(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        prior = self.forward(x)
        covariance = prior.lazy_covariance_matrix.evaluate_kernel()
        if covariance.batch_shape or not is_structured(covariance):
            raise ValueError("The Laplace model needs rows (n, d) and an unbatched kernel on nets.")
        return prior.mean.expand(self.num_latents, -1).T, covariance

    @torch.no_grad()
    def _laplace(self, mean: Tensor, covariance: LinearOperator) -> Laplace:
        rows = as_covariance(covariance.detach(), [()])
        start = None if self._start is None else self._start.to(mean.device)
        laplace = Laplace(rows, self.link, self.counts, mean.detach(), max_dense_size(), start)
        self._start = laplace.coefficients
        return laplace

    def log_marginal_likelihood(self) -> Tensor:
        """The Laplace approximation of the log marginal likelihood, per row."""
        mean, covariance = self._prior(self.train_x)
        laplace = self._laplace(mean, covariance)
        total = laplace.log_marginal_likelihood(lambda v: covariance @ v.to(covariance.dtype), mean)
        return (total / len(mean)).to(covariance.dtype)

    def loss(self) -> Tensor:
        """The negated log marginal likelihood and log priors per row, with a limit on the scale.

        On separable data the approximation rewards an ever larger scale, which would drive all
        probabilities toward uniform. Prior variances past 100 are therefore penalised.
        """
        priors = sum(
            prior.log_prob(of(module)).sum() for _, module, prior, of, _ in self.named_priors()
        )
        few = self.train_x[:: math.ceil(len(self.train_x) / 16)]
        variance = self._prior(few)[1].diagonal().mean()
        excess = (variance / MAX_PRIOR_VARIANCE).log().relu()
        return excess**2 - self.log_marginal_likelihood() - priors / len(self.train_x)

    def _conditioned(self) -> Posterior:
        key = torch.cat([parameter.detach().flatten() for parameter in self.parameters()])
        if self._posterior is None or not torch.equal(self._posterior[0].to(key.device), key):
            with torch.no_grad():
                laplace = self._laplace(*self._prior(self.train_x))
                mean = laplace.latents.lift(laplace.coefficients.reshape(-1, 1))
                count = settings.num_posterior_draws.value() or max(128 // self.num_latents, 16)
                self._posterior = key, around(mean, laplace.system(laplace.mode), count)
        return self._posterior[1]

    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        x = x.unsqueeze(-1) if x.ndim == 1 else x
        if self.training:
            return super().__call__(x, **kwargs)
        mean, prior = self._prior(x)
        if self.num_latents > 1:
            identity = to_linear_operator(torch.eye(self.num_latents).to(mean))
            prior = KroneckerProductLinearOperator(prior, identity)
        covariance = PosteriorLinearOperator(prior, mean.new_zeros(1, 1), [self._conditioned()])
        mean = mean + covariance.mean().view_as(mean).to(mean)
        if self.num_latents > 1:
            return MultitaskMultivariateNormal(mean.contiguous(), covariance)
        return MultivariateNormal(mean.squeeze(-1), covariance)

    def predict_proba(self, x: Tensor) -> Tensor:
        """Class probabilities (n, C), averaged over the latent posterior. Call ``eval`` first."""
        if self.training:
            raise RuntimeError("Call eval() before predict_proba.")
        return torch.cat([self._probabilities(self(chunk)) for chunk in x.split(_CHUNK)])

    def _probabilities(self, latent: MultivariateNormal) -> Tensor:
        if self.num_latents == 1:
            return self.link.probabilities(latent.mean.unsqueeze(1), latent.variance.unsqueeze(1))
        # The data say nothing of a shift common to all classes, which correlates them.
        blocks = latent.lazy_covariance_matrix.diagonal_blocks(self.num_latents)
        return self.link.probabilities(latent.mean, blocks)
