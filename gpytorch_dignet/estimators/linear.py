"""The two linear classifiers that GP classification generalises."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .. import limits
from ..data.columns import to_numpy
from ..likelihoods.links import get_link
from ..solver.newton import newton
from .labels import Classifier, read_labels, read_weights


def _whitening(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and its inverse, where ``x @ A`` is white and has no redundant columns."""
    scale = (weights @ x.square()).sqrt()
    inverse = torch.where(scale > 0, 1 / scale, 0)
    _, values, vectors = torch.linalg.svd(
        x * inverse * weights.sqrt()[:, None], full_matrices=False
    )
    keep = values > 1e-7 * values[0]
    values, vectors = values[keep], vectors[keep]
    return (vectors * inverse).T / values, values[:, None] * vectors * scale


class _LinearClassifier(Classifier, BaseEstimator):
    coef_: np.ndarray
    intercept_: np.ndarray

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        draft = copy.copy(self)  # a failed fit leaves this one as it was
        x = draft._features(X, reset=True)
        labels = read_labels(y, self)
        check_consistent_length(x, labels)
        weights = read_weights(sample_weight, labels)
        draft._set_classes(labels, weights)
        draft._fit(x, torch.tensor(draft._count(labels, weights)))
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, x: Tensor, counts: Tensor) -> None:
        raise NotImplementedError

    def _features(self, data: Any, reset: bool = False) -> Tensor:
        if not reset:
            check_is_fitted(self)
        names = getattr(self, "feature_names_in_", [])
        if not reset and len(names) and set(getattr(data, "columns", ())) == set(names):
            data = data[list(names)]
        return torch.tensor(
            validate_data(self, to_numpy(data), reset=reset, dtype=np.float64).copy()
        )

    def _latent(self, data: Any) -> Tensor:
        return self._features(data) @ torch.tensor(self.coef_).T + torch.tensor(self.intercept_)

    def decision_function(self, X: Any) -> np.ndarray:
        """The log odds of the second class, (n,), or each class's activation, (n, C)."""
        return self._latent(X).squeeze(1).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior probability of each class, (n, C)."""
        latent = self._latent(X)
        return get_link(None, len(self.classes_)).log_probabilities(latent).exp().numpy()


class GaussianGenerativeClassifier(_LinearClassifier):
    """Normal classes with one shared covariance, fitted by maximum likelihood.

    Directions in which no class varies are left out, also from the densities.

    Attributes:
        priors_: each class's share.
        means_: each class's mean.
        covariance_: the covariance within classes.
        coef_: the slopes of the linear posterior that follows.
        intercept_: its intercepts.
    """

    def __init__(self, class_weight: Any = None) -> None:
        self.class_weight = class_weight

    def _fit(self, x: Tensor, counts: Tensor) -> None:
        priors, weights = counts.sum(0) / counts.sum(), counts.sum(1) / counts.sum()
        means = x[0] + counts.T @ (x - x[0]) / counts.sum(0).clamp_min(1e-300)[:, None]
        within, centre = x - means[counts.argmax(1)], priors @ means
        self._whiten, self._colour = _whitening(within, weights)
        whitened = (means - centre) @ self._whiten
        coef = whitened @ self._whiten.T
        intercept = priors.log() - whitened.square().sum(1) / 2 - coef @ centre
        if len(priors) == 2:
            coef, intercept = coef.diff(dim=0), intercept.diff()
        self.priors_, self.means_ = priors.numpy(), means.numpy()
        self.covariance_ = (within.T * weights @ within).numpy()
        self.coef_, self.intercept_ = coef.numpy(), intercept.numpy()

    def class_log_densities(self, X: Any) -> np.ndarray:
        """``log p(x | class)``, (n, C)."""
        whitened = (self._features(X)[:, None] - torch.tensor(self.means_)) @ self._whiten
        log_volume = torch.linalg.svdvals(self._colour).log().sum()
        constant = log_volume + whitened.shape[-1] * math.log(2 * math.pi) / 2
        return (-whitened.square().sum(-1) / 2 - constant).numpy()

    def score_samples(self, X: Any) -> np.ndarray:
        """The marginal ``log p(x)``, (n,)."""
        joint = torch.tensor(self.class_log_densities(X)) + torch.tensor(self.priors_).log()
        return joint.logsumexp(1).numpy()

    def sample(self, n_samples: int = 1, random_state: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        """Draw new rows and their labels."""
        check_is_fitted(self)
        rng = check_random_state(random_state)
        codes = rng.choice(len(self.classes_), n_samples, p=self.priors_)
        noise = rng.normal(size=(n_samples, len(self._colour))) @ self._colour.numpy()
        return self.means_[codes] + noise, self.classes_[codes]


class GaussianBasis:
    """Basis functions ``N(x; centre, variance I)``, one for each row of ``centres``."""

    def __init__(self, centres: Any, variance: float) -> None:
        self.centres, self.variance = check_array(to_numpy(centres), dtype=np.float64), variance
        if not variance > 0:
            raise ValueError(f"variance must be positive, not {variance}.")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        squares = cdist(x, self.centres, "sqeuclidean")
        volume = (2 * np.pi * self.variance) ** (x.shape[1] / 2)
        return np.exp(-squares / (2 * self.variance)) / volume


class NewtonLogisticRegression(_LinearClassifier):
    """Unpenalised logistic or softmax regression by Newton-Raphson, which is IRLS.

    Where the classes are separable no maximum exists. The fit then warns, sets ``separable_``,
    and, if they separate completely, stops once its cross-entropy proves that.

    Args:
        basis: maps rows (n, d) to features (n, k); by default, the columns themselves.
        class_weight: a dictionary from labels to weights, or ``"balanced"``.

    Attributes:
        weights_history_: the intercept and coefficients from zero on, (steps + 1, L, 1 + k).
        error_history_: the cross-entropy of each.
    """

    def __init__(
        self, basis: Callable[[np.ndarray], Any] | None = None, class_weight: Any = None
    ) -> None:
        self.basis, self.class_weight = basis, class_weight

    def _features(self, data: Any, reset: bool = False) -> Tensor:
        x = super()._features(data, reset)
        if self.basis is None:
            return x
        return torch.tensor(check_array(to_numpy(self.basis(x.numpy())), dtype=np.float64))

    def _fit(self, x: Tensor, counts: Tensor) -> None:
        link, shares = get_link(None, counts.shape[1]), counts.sum(1) / counts.sum()
        centre = x[0] + shares @ (x - x[0])
        whiten = _whitening(x - centre, shares)[0]  # Newton's steps do not depend on this
        design = torch.cat([torch.ones_like(x[:, :1]), (x - centre) @ whiten], dim=1)
        size = link.num_latents(counts.shape[1]), design.shape[1]
        limits.require_memory(
            8 * len(x) * size[0] ** 2 * size[1], "Newton's method", "Use fewer features."
        )

        def error(weights: Tensor) -> float:
            return -float(link.log_likelihood(design @ weights.T, counts))

        def direction(weights: Tensor) -> tuple[Tensor, float]:
            latent = design @ weights.T
            gradient = (link.derivatives(latent, counts)[0].T @ design).flatten()
            root = torch.einsum("nab,nk->nbak", link.curvature_root(latent, counts), design)
            root = root.reshape(-1, len(gradient))
            step = torch.linalg.pinv(root.T @ root, rtol=1e-12, hermitian=True) @ gradient
            return step.view(size), float(step @ gradient)

        history, proof = [], math.log(2) * min(float(counts[counts > 0].min()), 1) / 2
        for state in newton(error, direction, design.new_zeros(size), 1e-10 * float(counts.sum())):
            history.append(state)
            if state[1] < proof:  # no row can be on the wrong side
                break
        path = torch.stack([weights for weights, _ in history])
        self.separable_ = bool((design @ (path[-1] - path[-2]).T)[shares > 0].abs().max() > 0.1)
        if self.separable_:
            message = "The classes are separable, so no maximum exists. The fit stopped early."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        coefs = path[..., 1:] @ whiten.T
        intercepts = path[..., :1] - coefs @ centre[:, None]
        self.weights_history_ = torch.cat([intercepts, coefs], -1).numpy()
        self.error_history_ = np.array([value for _, value in history])
        self.intercept_, self.coef_ = intercepts[-1, :, 0].numpy(), coefs[-1].numpy()
        self.n_iter_ = len(history) - 1
