"""GPyTorch likelihoods for the links that it lacks, or gets wrong in corner cases."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import Likelihood, _OneDimensionalLikelihood
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from .links import Logistic, Softmax


class LogisticBernoulliLikelihood(_OneDimensionalLikelihood):
    """``p(y = 1 | f) = 1 / (1 + exp(-f))``, for labels 0 and 1."""

    has_analytic_marginal = True

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Bernoulli:
        return Bernoulli(logits=function_samples)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not ((observations == 0) | (observations == 1)).all():
            raise ValueError("Labels must be 0 and 1, or booleans. For signs, pass labels > 0.")
        signs = 2 * observations.to(function_dist.mean) - 1
        return self.quadrature(lambda f: torch.nn.functional.logsigmoid(signs * f), function_dist)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Bernoulli:
        mean, variance = function_dist.mean.unsqueeze(-1), function_dist.variance.unsqueeze(-1)
        return Bernoulli(probs=Logistic().probabilities(mean, variance)[..., 1].clamp_max(1))


class CategoricalLikelihood(Likelihood):
    """The softmax of one latent function for each class, for labels 0 to C - 1.

    Unlike GPyTorch's ``SoftmaxLikelihood`` it has no mixing weights, never transposes its input,
    and its marginal is one table of probabilities, ``likelihood(model(x)).probs``.
    """

    has_analytic_marginal = True

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        return Categorical(logits=function_samples)

    def expected_log_prob(
        self,
        observations: Tensor,
        function_dist: MultitaskMultivariateNormal,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if observations.shape != function_dist.mean.shape[:-1]:
            raise ValueError("Give one label per row. For one-hot rows, pass labels.argmax(-1).")
        count = torch.Size([gpytorch.settings.num_likelihood_samples.value()])
        samples = Normal(function_dist.mean, function_dist.stddev).rsample(count)
        return Categorical(logits=samples, validate_args=True).log_prob(observations).mean(0)

    def marginal(
        self, function_dist: MultitaskMultivariateNormal, *args: Any, **kwargs: Any
    ) -> Categorical:
        mean, variance = function_dist.mean, function_dist.variance
        probabilities = Softmax().probabilities(mean.flatten(0, -2), variance.flatten(0, -2))
        return Categorical(probs=probabilities.view_as(mean))
