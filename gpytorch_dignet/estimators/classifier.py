from __future__ import annotations

from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from sklearn.utils._param_validation import StrOptions
from torch import Tensor

from ..data import training_set
from ..data.columns import read_table
from ..data.rows import Rows
from ..data.source import Data
from ..fitting.classification import ClassificationFit
from ..fitting.job import Job
from ..likelihoods.links import Link, get_link
from .base import DigitalNetEstimator
from .labels import Classifier, read_labels, read_weights, tally


def _order_by_place(rows: Rows) -> np.ndarray:
    """Number the classes of sorted rows by where they lie, so that spelling changes nothing."""
    counts = rows.weights.unsqueeze(1) * rows.targets
    places = torch.arange(len(rows)).sqrt().double() @ counts / counts.sum(0)
    return np.argsort(places.numpy(), kind="stable")


class DigitalNetGPClassifier(Classifier, DigitalNetEstimator):
    """Gaussian process classification on digital nets, for two or more classes.

    It takes the same X as :class:`DigitalNetGPRegressor`, and labels of any kind. Probabilities
    are averaged over the latent posterior, so they approach the classes' shares far from the data.

    Args:
        inference: ``"variational"``, ``"laplace"`` or ``"dirichlet"``.
        link: ``"logistic"``, ``"probit"`` or ``"softmax"``. By default the first for two classes,
            and the last for more and for Dirichlet inference.
        class_weight: a dictionary from labels to weights, or ``"balanced"``.
        bounds, layout, device, distributed, progress, random_state: as for the regressor.
        num_draws: the draws behind each latent variance: 47 for two classes, and 15 for more
            or where very many rows are solved in passes.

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
        distributed: bool = False,
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.inference, self.link, self.class_weight = inference, link, class_weight
        self.bounds, self.layout, self.num_draws = bounds, layout, num_draws
        self.device, self.distributed = device, distributed
        self.progress, self.random_state = progress, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to rows and labels, or to a ``DataLoader``. A row of weight w counts as w rows."""
        return self._commit(lambda draft, job: draft._fit(job, X, y, sample_weight))

    @property
    def _link(self) -> Link:
        return get_link(self.link_, len(self._order))

    def _read_data(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> Data:
        table, labels = read_table(X, self), read_labels(y, self)
        check_consistent_length(table.columns[0], labels)
        return Data(table, labels, read_weights(sample_weight, labels), np.empty((len(labels), 0)))

    def _prepare(self, data: Data) -> Data:
        counts = self._count(data.y, data.weights)[:, self._order]
        data, counts = data[counts.any(1)], counts[counts.any(1)]
        return Data(data.table, counts / counts.sum(1, keepdims=True), counts.sum(1), data.known)

    def _fit(self, job: Job, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> None:
        if self.inference == "dirichlet" and self.link not in (None, "softmax"):
            raise ValueError(f"Dirichlet inference has the softmax link, not {self.link!r}.")
        source = self._source(job, X, y, sample_weight)
        tallies = job.ranks.each(lambda: [tally(p.y, p.weights) for p in source.slices()])
        totals = self._set_classes(*map(np.concatenate, zip(*chain(*tallies), strict=True)))
        if classes is not None and len(missing := np.setdiff1d(classes, self.classes_)):
            raise ValueError(f"The first call needs rows of every class, but lacks {missing}.")
        sample = source.sample(training_set.SAMPLE_ROWS, job.seed)
        self._order = np.flatnonzero(totals)
        self._fit_encoder(job, self._prepare(sample), rescale=False)
        rows = self._encode(sample)
        order = _order_by_place(rows.merged())
        self._order, rows.targets = self._order[order], rows.targets[:, order]
        binary = len(self._order) == 2 and self.inference != "dirichlet"
        self.link_ = self.link or ("logistic" if binary else "softmax")
        self._absorb(job, None, source, rows)
        self._train(job)

    def _train(self, job: Job) -> None:
        self._model, self.surfaces_ = ClassificationFit.fit(
            self._set, self._link, self.inference, self._encoded_bounds(), job
        )
        self.n_iter_ = self._model.num_steps

    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Add rows of known classes, keeping the hyperparameters if the nets cover the rows.

        The first call is a full fit, and must hold all of ``classes``.
        """
        if not hasattr(self, "surfaces_"):
            return self._commit(lambda draft, job: draft._fit(job, X, y, sample_weight, classes))
        self._require_rows()
        return self._commit(lambda draft, job: draft._add(job, X, y, sample_weight))

    def _add(self, job: Job, X: Any, y: Any, sample_weight: Any) -> None:
        source = self._source(job, X, y, sample_weight)
        sample = source.sample(training_set.SAMPLE_ROWS, job.seed)
        unfitted = np.delete(self._count(sample.y, sample.weights), self._order, axis=1).any(1)
        if unfitted.any():
            raise ValueError(f"The classes {np.unique(sample.y[unfitted])} are new. Fit again.")
        resume = self._set.shards is not None
        self._absorb(job, self._set, source, self._encode(sample))
        if self._set.sample.mostly_within(self._model.kernel.geometry):
            self.surfaces_ = self._model.condition(self._set, [*self.surfaces_], job, resume)
        else:
            self._train(job)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        points = self.surfaces_[0].locate(x)
        means = torch.stack([surface.mean_at(points) for surface in self.surfaces_], 1)
        return means, torch.stack([surface.variance_at(points) for surface in self.surfaces_], 1)

    def _by_class(self, values: Tensor, absent: float) -> np.ndarray:
        table = np.full((len(values), len(self.classes_)), absent)
        table[:, self._order] = values.numpy()
        return table

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, (n, C)."""
        parts = [self._link.probabilities(*self._moments(x)) for x in self._chunks(self._read(X))]
        return self._by_class(torch.cat(parts), 0.0)

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The latent posterior: (n,) in favour of the later class, or (n, C) under a softmax."""
        parts = map(self._moments, self._chunks(self._read(X)))
        mean, variance = map(torch.cat, zip(*parts, strict=True))
        if self.link_ == "softmax":
            return self._by_class(mean, -np.inf), self._by_class(variance, 0.0)
        return mean[:, 0].numpy() * np.sign(self._order[1] - self._order[0]), variance[:, 0].numpy()
