"""How an ``ExactGP`` on nets predicts."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor

from .. import settings
from ..operators.design_linear_operator import DesignLinearOperator, DesignPosteriorLinearOperator
from ..operators.noisy_linear_operator import NoisyLinearOperator, max_dense_size
from ..operators.posterior_linear_operator import PosteriorLinearOperator
from ..operators.structure import as_covariance, pick
from ..solver.posterior import Posterior, condition

#: A missing target counts as an observation with this many times the largest noise and signal.
_MISSING_NOISE = 1e10


def _default_draws(num_rows: int) -> int:
    """With more rows, draws cost more, and the function holds less of a prediction's variance."""
    return 256 if num_rows <= 20_000 else 128 if num_rows <= 250_000 else 31


class RebuildingStrategy(DefaultPredictionStrategy):
    """A strategy whose caches cannot be updated, so fantasies start again from all the data."""

    def get_fantasy_strategy(
        self,
        inputs: Any,
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> DefaultPredictionStrategy:
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        # The output still refers to the original model's kernel, which may change later.
        covariance = full_output.lazy_covariance_matrix.evaluate_kernel().detach()
        frozen = type(full_output)(full_output.mean.detach(), covariance)
        return type(self)(full_inputs, frozen, full_targets, likelihood)


class DesignPredictionStrategy(RebuildingStrategy):
    """Exact, in memory linear in n, if the rows are a net. Otherwise GPyTorch's default."""

    @cached_property
    def _train_covariance(self) -> LinearOperator:
        return self.lik_train_train_covar.evaluate_kernel().detach()

    @cached_property
    def _weights(self) -> Tensor:
        residual = (self.train_labels - self.train_prior_dist.loc).detach().double()
        return self._train_covariance.solve(residual.unsqueeze(-1))

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        train = self._train_covariance
        if not isinstance(train, DesignLinearOperator):
            return super().exact_prediction(test_mean, test_test_covar, test_train_covar)
        covariance = DesignPosteriorLinearOperator(
            test_test_covar.detach(), test_train_covar.detach(), train
        )
        shift = torch.cat([block.double() @ self._weights for block in covariance.blocks()], dim=-2)
        return test_mean + shift.squeeze(-1).to(test_mean), covariance


class DigitalNetPredictionStrategy(RebuildingStrategy):
    """Keeps the posterior as tables on the nets, so a query costs nothing in the training rows."""

    _posteriors: list[Posterior] | None = None
    _parameters: list[Tensor] | None = None

    @property
    def reads_raw_rows(self) -> bool:
        """Whether the kernel gets the model's input itself.

        A feature map may scale by all the rows that it sees, so it must see the training rows.
        """
        lazy, (x, *others) = self.train_prior_dist.lazy_covariance_matrix, self.train_inputs
        is_lazy = isinstance(lazy, LazyEvaluatedKernelTensor)
        return is_lazy and not others and lazy.x1.data_ptr() == x.data_ptr()

    def _current_parameters(self) -> list[Tensor]:
        lazy = self.train_prior_dist.lazy_covariance_matrix
        if not isinstance(lazy, LazyEvaluatedKernelTensor):
            return []
        return [p.detach().clone() for m in (lazy.kernel, self.likelihood) for p in m.parameters()]

    @torch.no_grad()
    def _condition(self) -> list[Posterior]:
        prior = self.train_prior_dist
        covariance = prior.lazy_covariance_matrix
        if isinstance(covariance, LazyEvaluatedKernelTensor):
            covariance = covariance.clone()  # drops the matrix of earlier parameters
        prior = type(prior)(prior.mean, covariance.evaluate_kernel())
        marginal = self.likelihood(prior, self.train_inputs).lazy_covariance_matrix
        noisy = NoisyLinearOperator.adopt(marginal.evaluate_kernel())
        if noisy is None:
            raise ValueError("Prediction on nets needs independent noise: a diagonal covariance.")
        residual, noise = self.train_labels.double() - prior.loc, noisy._diag_tensor._diagonal()
        if (missing := residual.isnan()).any():
            if gpytorch.settings.observation_nan_policy.value() == "ignore":
                raise ValueError(
                    "The targets contain NaN. Drop those rows, or set observation_nan_policy."
                )
            huge = _MISSING_NOISE * noisy.diagonal().max()
            residual, noise = residual.masked_fill(missing, 0), torch.where(missing, huge, noise)
        self._batch_shape = torch.broadcast_shapes(noisy.batch_shape, residual.shape[:-1])
        count = settings.num_posterior_draws.value() or _default_draws(self.num_train)
        posteriors = []
        for index in np.ndindex(*self._batch_shape):
            rows = as_covariance(noisy._linear_op.detach(), [index])
            observed = pick(noise, index, 1).detach(), pick(residual, index, 1)
            posteriors.append(condition(rows, *observed, count, max_dense_size()))
        return posteriors

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        parameters = self._current_parameters()
        unchanged = all(map(torch.equal, parameters, self._parameters or ()))
        if self._posteriors is None or not unchanged:
            self._posteriors, self._parameters = self._condition(), parameters
        batch = torch.broadcast_shapes(self._batch_shape, test_test_covar.batch_shape)
        owners = torch.arange(len(self._posteriors)).view(*self._batch_shape, 1, 1).to(test_mean)
        covariance = PosteriorLinearOperator(test_test_covar, owners, self._posteriors)
        covariance = covariance._expand_batch(batch)
        mean = (test_mean + covariance.mean()).to(covariance.dtype)
        if gpytorch.settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*covariance.shape)
        return mean, covariance
