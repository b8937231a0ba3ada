"""Cross-validation objectives for an ``ExactGP`` whose rows are a net, in O(n log n)."""

from __future__ import annotations

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from ..designs import losses
from ..operators.design_linear_operator import DesignLinearOperator


class DigitalNetLeaveOneOutLikelihood(ExactMarginalLogLikelihood):
    """The value of GPyTorch's ``LeaveOneOutPseudoLikelihood``, without its dense inverse."""

    def _score(self, eigenvalues: Tensor, coefficients: Tensor) -> Tensor:
        return losses.leave_one_out_log_likelihood(eigenvalues, coefficients)

    def forward(self, function_dist: MultivariateNormal, target: Tensor, *params: Any) -> Tensor:
        marginal = self.likelihood(function_dist, *params)
        covariance = marginal.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(covariance, DesignLinearOperator):
            raise ValueError(
                f"{type(self).__name__} needs a DigitalShiftInvariantKernel, equal noise, and rows "
                "that are a digital net. Otherwise use ExactMarginalLogLikelihood."
            )
        score = self._score(
            covariance.dyadic.eigenvalues, covariance.transform(target - marginal.mean)
        )
        return self._add_other_terms(score.to(target) * target.shape[-1], params) / target.shape[-1]


class DigitalNetGeneralizedCrossValidation(DigitalNetLeaveOneOutLikelihood):
    """Minus half the log of the GCV error, to be maximised. It does not determine the scale."""

    def _score(self, eigenvalues: Tensor, coefficients: Tensor) -> Tensor:
        return -losses.cross_validation_error(eigenvalues, coefficients).log() / 2
