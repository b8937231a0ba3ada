"""What the GP estimators share: reading input, all-or-nothing fits, chunks and saving."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm.auto import tqdm

from ..data import training_set
from ..data.columns import Table, read_table
from ..data.encoder import Encoder
from ..data.rows import Rows
from ..data.source import Data, Source, unloaded
from ..data.training_set import TrainingSet
from ..fitting.design_surface import DesignSurface
from ..fitting.job import Job
from ..fitting.surface import Surface
from ..nets.construction import as_bounds
from ..solver.ranks import Ranks
from . import storage

_CHUNK = 1 << 16


class DigitalNetEstimator(BaseEstimator):
    """Subclasses fill ``encoder_`` and ``surfaces_``, and name what else is saved."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "bounds": ["array-like", None],
        "layout": [StrOptions({"auto", "coordinates", "table"})],
        "num_draws": [Interval(Integral, 2, 4096, closed="both"), None],
        "device": [str, torch.device],
        "distributed": ["boolean"],
        "progress": ["boolean"],
        "random_state": ["random_state"],
    }
    _saved_attributes: ClassVar[tuple[str, ...]] = ()

    bounds: Any
    layout: str
    num_draws: int | None
    device: str | torch.device
    distributed: bool
    progress: bool
    random_state: Any
    encoder_: Encoder
    surfaces_: list[Any]
    _set: TrainingSet

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def n_features_in_(self) -> int:
        return len(self.encoder_.kinds)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self.encoder_.names is None:
            raise AttributeError("The estimator was fitted on columns without names.")
        return np.array(self.encoder_.names, dtype=object)

    def _commit(self, work: Callable[[Self, Job], None]) -> Self:
        """Do the work on a copy, so that a failure or an interrupt leaves this fit as it was."""
        self._validate_params()
        draft, ranks = copy.copy(self), Ranks(self.distributed)
        rng = check_random_state(self.random_state)
        seed = ranks.first(lambda: int(rng.randint(1 << 31)))
        bar = tqdm(
            desc="Fitting",
            unit=" steps",
            delay=5,
            mininterval=1,
            leave=False,
            disable=not self.progress or ranks.own > 0,
        )
        with bar, torch.inference_mode(False), torch.no_grad():
            work(draft, Job(self.layout, self.num_draws, self.device, seed, ranks, bar.update))
        self.__dict__ = draft.__dict__
        return self

    def _read_data(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> Data:
        raise NotImplementedError

    def _prepare(self, data: Data) -> Data:
        """Convert a slice of the data to float64 targets (n, T), weights and known noise."""
        raise NotImplementedError

    def _source(self, job: Job, X: Any, y: Any, sample_weight: Any, noise: Any = None) -> Source:
        found: list[Data | None] = []

        def read() -> None:
            x, targets, weights = unloaded(X, y, sample_weight)
            empty = self.distributed and not len(x)
            found.append(None if empty else self._read_data(x, targets, weights, noise))

        job.ranks.each(read)
        return Source(found[0], job.ranks)

    def _fit_encoder(self, job: Job, sample: Data, rescale: bool) -> None:
        centred = sample.y - np.average(sample.y, axis=0, weights=sample.weights)
        spread = np.average(centred**2, axis=0, weights=sample.weights) ** 0.5
        targets = centred / np.where(rescale & (spread > 0), spread, 1)
        self.encoder_ = job.ranks.first(
            lambda: Encoder.fit(sample.table.with_text_parsed(), targets, sample.weights)
        )

    def _align(self, table: Table) -> Table:
        return table.aligned(self.encoder_.names, self.encoder_.kinds, type(self).__name__)

    def _encode(self, data: Data) -> Rows:
        data = self._prepare(data)
        x = self.encoder_(self._align(data.table))
        return Rows.single(x, *map(torch.tensor, (data.y, data.weights, data.known)))

    def _absorb(
        self, job: Job, old: TrainingSet | None, source: Source, sample: Rows, whole: bool = False
    ) -> None:
        """Add the source's rows to the ``old`` ones. All are kept if few, or if ``whole``."""
        old = old or TrainingSet(sample[np.arange(0)])
        if whole or old.num_rows + source.num_rows <= training_set.SAMPLE_ROWS:
            self._set = old.with_all(sample)
            return
        chunks, bounds = map(self._encode, source.chunks()), self._encoded_bounds()
        self._set = old.with_sampled(
            sample, source.num_rows, chunks, bounds, job.layout, job.seed, job.ranks
        )

    def _require_rows(self) -> None:
        check_is_fitted(self)
        if not hasattr(self, "_set"):
            raise ValueError("A loaded estimator has no training rows. Fit it on all the rows.")

    def _encoded_bounds(self) -> np.ndarray | None:
        if self.bounds is None:
            return None
        return self.encoder_.encode_bounds(as_bounds(self.bounds, self.n_features_in_))

    def _read(self, data: Any) -> Table:
        check_is_fitted(self)
        return self._align(read_table(data, self))

    def _chunks(self, table: Table) -> Iterator[Tensor]:
        return (self.encoder_(table[at : at + _CHUNK]) for at in range(0, len(table), _CHUNK))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, atomically. It holds no training rows."""
        check_is_fitted(self)
        parameters = self.get_params() | {"device": "cpu"}
        del parameters["distributed"]
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        header = {
            "class": type(self).__name__,
            "parameters": parameters,
            "encoder": dataclasses.asdict(self.encoder_),
            "attributes": {name: getattr(self, name) for name in self._saved_attributes},
        }
        storage.write(path, header, [surface.to_tensors() for surface in self.surfaces_])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that :meth:`save` wrote. No code from the file is run."""
        with storage.reading(path, cls.__name__) as (header, groups):
            estimator = cls(**header["parameters"])
            estimator.encoder_ = Encoder(**header["encoder"])
            estimator.surfaces_ = [
                (DesignSurface if "generators" in g else Surface).from_tensors(g) for g in groups
            ]
            for name in cls._saved_attributes:
                setattr(estimator, name, header["attributes"][name])
        return estimator
