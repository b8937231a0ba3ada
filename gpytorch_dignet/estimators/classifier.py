from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from sklearn.utils._param_validation import StrOptions
from torch import Tensor

from ..likelihoods.links import Link, get_link
from .base import DigitalNetEstimator
from .classification_fit import ClassificationFit
from .columns import read_table
from .encoder import Encoder
from .labels import Classifier, read_labels, read_weights
from .rows import Rows


class DigitalNetGPClassifier(Classifier, DigitalNetEstimator):
    """Gaussian process classification on digital nets, for two or more classes.

    It takes the same X as :class:`DigitalNetGPRegressor`, and labels of any kind. Probabilities
    are averaged over the latent posterior, so they approach the classes' shares far from the data.

    Args:
        inference: ``"variational"``, ``"laplace"`` or ``"dirichlet"``.
        link: ``"logistic"``, ``"probit"`` or ``"softmax"``. By default the first for two classes,
            and the last for more and for Dirichlet inference.
        class_weight: a dictionary from labels to weights, or ``"balanced"``.
        bounds, layout, device, progress, random_state: as for the regressor.
        num_draws: the draws behind each latent variance: 47 for two classes, and 15 for more.

    >>> x = np.linspace(-1, 1, 40)[:, None]
    >>> DigitalNetGPClassifier().fit(x, np.where(x[:, 0] > 0, "up", "down")).predict([[0.5]])
    array(['up'], dtype='<U4')
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        DigitalNetEstimator._parameter_constraints
        | {
            "inference": [StrOptions({"variational", "laplace", "dirichlet"})],
            "link": [StrOptions({"logistic", "probit", "softmax"}), None],
            "class_weight": [dict, StrOptions({"balanced"}), None],
        }
    )
    _saved_attributes = ("classes_", "link_", "n_iter_", "_order")

    def __init__(
        self,
        inference: str = "variational",
        *,
        link: str | None = None,
        class_weight: Any = None,
        bounds: Any = None,
        layout: str = "auto",
        num_draws: int | None = None,
        device: str | torch.device = "cpu",
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.inference, self.link, self.class_weight = inference, link, class_weight
        self.bounds, self.layout, self.num_draws = bounds, layout, num_draws
        self.device, self.progress, self.random_state = device, progress, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to rows ``X`` and labels ``y``. A row of weight w counts as w rows."""
        return self._commit(lambda draft, report: draft._fit(X, y, sample_weight, report))

    @property
    def _link(self) -> Link:
        return get_link(self.link_, len(self._order))

    def _fit(self, data: Any, y: Any, sample_weight: Any, report: Callable[[], object]) -> None:
        table = read_table(data, self).with_text_parsed()
        counts = self._count(table.columns[0], y, sample_weight)
        table, counts = table[counts.any(1)], counts[counts.any(1)]
        weights, totals = counts.sum(1), counts.sum(0)
        shares = counts / weights[:, None]
        self.encoder_ = Encoder.fit(table, shares - totals / totals.sum(), weights)
        rows = Rows.single(self.encoder_(table), *map(torch.tensor, (shares, weights))).merged()
        # Classes are numbered by where they lie, so that their spelling changes nothing.
        present = np.flatnonzero(totals)
        places = (rows.weights * torch.arange(len(rows)).sqrt() @ rows.targets).numpy()[present]
        self._order = present[np.argsort(places / totals[present], kind="stable")]
        rows.targets, rows.squares = rows.targets[:, self._order], rows.squares[:, :0]
        if self.inference == "dirichlet" and self.link not in (None, "softmax"):
            raise ValueError(f"Dirichlet inference has the softmax link, not {self.link!r}.")
        binary = len(present) == 2 and self.inference != "dirichlet"
        self.link_ = self.link or ("logistic" if binary else "softmax")
        self._rows = rows
        self._train(report)

    def _train(self, report: Callable[[], object]) -> None:
        on_device = self._rows.to(self.device)
        options = self._encoded_bounds(), self.layout, self._seed(), report
        self._model = ClassificationFit.train(on_device, self._link, self.inference, *options)
        self.surfaces_ = self._model.condition(on_device, self.num_draws, report)
        self.n_iter_ = self._model.num_steps

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows of known classes, keeping the hyperparameters if the nets cover the rows.

        The first call is a full fit, and must hold all of ``classes``.
        """
        if not hasattr(self, "surfaces_"):
            if classes is not None and len(missing := np.setdiff1d(classes, read_labels(y, self))):
                raise ValueError(f"The first call needs rows of every class, but lacks {missing}.")
            return self.fit(X, y, sample_weight)
        self._require_rows()
        return self._commit(lambda draft, report: draft._add(X, y, sample_weight, report))

    def _add(self, data: Any, y: Any, sample_weight: Any, report: Callable[[], object]) -> None:
        x, labels = self.encoder_(self._read(data)), read_labels(y, self)
        check_consistent_length(x, labels)
        shares = (labels[:, None] == self.classes_[self._order]).astype(float)
        if not shares.any(1).all():
            raise ValueError(f"The classes {np.unique(labels[~shares.any(1)])} are new. Fit again.")
        weights = read_weights(sample_weight, labels) * (shares @ self._class_weights[self._order])
        added = Rows.single(x, *map(torch.tensor, (shares, weights)))[weights > 0]
        added.squares = added.squares[:, :0]
        self._rows, self._model = (self._rows + added).merged(), copy.copy(self._model)
        if self._rows.mostly_within(self._model.kernel.geometry):
            rows = self._rows.to(self.device)
            self.surfaces_ = self._model.condition(rows, self.num_draws, report)
        else:
            self._train(report)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.surfaces_[0].locate(x)
        means, variances = zip(*(s.moments(points, True) for s in self.surfaces_), strict=True)
        return torch.stack(means, 1), torch.stack(variances, 1)

    def _by_class(self, values: Tensor, absent: float) -> np.ndarray:
        table = np.full((len(values), len(self.classes_)), absent)
        table[:, self._order] = values.numpy()
        return table

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, (n, C)."""
        parts = [self._link.probabilities(*self._moments(x)) for x in self._chunks(X)]
        return self._by_class(torch.cat(parts), 0.0)

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The latent posterior: (n,) in favour of the later class, or (n, C) under a softmax."""
        mean, variance = map(torch.cat, zip(*map(self._moments, self._chunks(X)), strict=True))
        if self.link_ == "softmax":
            return self._by_class(mean, -np.inf), self._by_class(variance, 0.0)
        return mean[:, 0].numpy() * np.sign(self._order[1] - self._order[0]), variance[:, 0].numpy()
