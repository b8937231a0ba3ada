from __future__ import annotations

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import DirichletClassificationLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from torch import Tensor

from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..likelihoods.links import Softmax, as_labels


class DigitalNetGP(ExactGP):
    """An ordinary ``ExactGP`` with a constant mean and, by default, the kernel of ``from_data``."""

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
    ) -> None:
        super().__init__(train_x, train_y, likelihood or GaussianLikelihood())
        if covar_module is None:
            covar_module = ScaleKernel(DigitalNetInterpolationKernel.from_data(train_x, train_y))
        self.covar_module = covar_module
        self.mean_module = ConstantMean(batch_shape=train_y.shape[:-1])
        self.to(train_y.device, train_y.dtype if train_x.dtype == train_y.dtype else torch.float64)
        self.mean_module.constant = self.train_targets.mean(-1)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class DigitalNetDirichletGP(DigitalNetGP):
    """Classification as regression on the logs of Dirichlet counts (Milios and others, 2018).

    Train it like any ``ExactGP``, on ``model.train_targets``, and sum the loss over the classes.

    Args:
        train_x: the rows, (n, d).
        labels: integers from 0 to C - 1.
        covar_module: a kernel with ``batch_shape=(C,)``; by default that of ``from_data``.
        alpha_epsilon: the prior count of each class.
    """

    def __init__(
        self,
        train_x: Tensor,
        labels: Tensor,
        covar_module: Kernel | None = None,
        alpha_epsilon: float = 0.01,
    ) -> None:
        labels = as_labels(labels)
        likelihood = DirichletClassificationLikelihood(
            labels, alpha_epsilon, learn_additional_noise=True, dtype=train_x.dtype
        )
        if covar_module is None:
            kernel = DigitalNetInterpolationKernel.from_data(train_x, labels)
            covar_module = ScaleKernel(kernel, batch_shape=torch.Size([likelihood.num_classes]))
        super().__init__(train_x, likelihood.transformed_targets, likelihood, covar_module)

    def predict_proba(self, x: Tensor) -> Tensor:
        """Class probabilities (n, C), averaged over the latent posterior. Call ``eval`` first."""
        latent = self(x)
        return Softmax().probabilities(latent.mean.mT, latent.variance.mT)

    def get_fantasy_model(self, *args: object, **kwargs: object) -> ExactGP:
        raise NotImplementedError(
            "Adding labels to a Dirichlet model is not supported. Build a new one on all the "
            "rows with the same covar_module, or use DigitalNetGPClassifier.partial_fit."
        )
