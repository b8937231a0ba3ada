"""What a fitted estimator keeps of its rows: all of them, or a sample beside cells or shards."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .. import limits
from ..planning.ladder import aspect
from ..planning.pilot import Survey, standardised
from ..solver.ranks import Ranks
from .cells import Cells
from .rows import Rows
from .shards import Shards

#: Up to this many rows are kept whole. Of more, a sample of this size is.
SAMPLE_ROWS = 1 << 17


@dataclass(frozen=True)
class TrainingSet:
    """Never modified. All but the contents of ``Shards`` is the same on every rank.

    Attributes:
        sample: merged rows; all of them if there is no ``bulk``.
        num_rows: how many rows were given, on all ranks.
    """

    sample: Rows
    num_rows: int = 0
    bulk: Cells | Shards | None = None

    def with_all(self, rows: Rows) -> TrainingSet:
        return TrainingSet(Rows.join([self.sample, rows]).merged(), self.num_rows + len(rows))

    def with_sampled(
        self,
        sample: Rows,
        num_rows: int,
        chunks: Iterable[Rows],
        bounds: Any,
        layout: str,
        seed: int,
        ranks: Ranks,
    ) -> TrainingSet:
        """Add ``num_rows`` rows, given a sample of them and this rank's chunks."""
        total, rng = self.num_rows + num_rows, np.random.default_rng([seed, self.num_rows])

        def thinned(rows: Rows, stands_for: int) -> Rows:
            share = SAMPLE_ROWS / total * stands_for / max(float(rows.counts.sum()), 1)
            keep = rng.random(len(rows)) < share
            if len(rows):  # the nets must still reach every row, and see every class
                for matrix in (rows.x, -rows.x, rows.targets):
                    keep[matrix.argmax(0)] = True
            return rows[keep]

        both = Rows.join([thinned(self.sample, self.num_rows), thinned(sample, num_rows)]).merged()
        bulk = self.bulk or ranks.first(lambda: _empty_bulk(both, bounds, layout, seed, ranks))
        if isinstance(bulk, Cells):
            bulk = bulk.reaching(both.x.numpy())
        if self.bulk is None and self.num_rows:
            bulk = bulk.with_shared(self.sample)
        return TrainingSet(both, total, bulk.with_own(chunks))

    @cached_property
    def _for_fitting(self) -> tuple[Rows, bool]:
        return self.bulk.for_fitting() if isinstance(self.bulk, Cells) else (self.sample, False)

    @property
    def rows(self) -> Rows:
        """What hyperparameters are fitted on. Unless there are shards, these stand for all rows."""
        return self._for_fitting[0]

    @property
    def is_pooled(self) -> bool:
        """Whether ``rows`` are centroids of different places."""
        return self._for_fitting[1]

    @property
    def shards(self) -> Shards | None:
        return self.bulk if isinstance(self.bulk, Shards) else None

    @property
    def multiplicity(self) -> float:
        """How many rows each row of the sample stands for."""
        return self.num_rows / float(self.sample.counts.sum())

    @property
    def num_planned(self) -> int:
        """The number of distinct rows that the nets will be conditioned on, roughly."""
        singles = int((self.rows.counts == 1).sum()) if self.shards else 0
        return len(self.rows) + int(singles * (self.multiplicity - 1))

    def plan_options(self, bounds: Any, layout: str) -> tuple[Any, str]:
        """The bounds and layout for nets on ``rows``, which may not reach as far as all rows."""
        if not isinstance(self.bulk, Cells):
            return bounds, "table" if self.bulk else layout
        ends = self.bulk.box.T if bounds is None else np.c_[self.bulk.box.T, bounds]
        bounds = np.c_[ends.min(1), ends.max(1)] if np.ptp(ends, axis=1).all() else None
        return bounds, layout if len(self.bulk.strays) else "coordinates"


@dataclass
class Output:
    """One target of a training set, on a device."""

    whole: TrainingSet
    number: int
    device: str | torch.device

    @cached_property
    def rows(self) -> Rows:
        return self.whole.rows.target(self.number).to(self.device)

    def all_rows(self) -> Rows:
        if (shards := self.whole.shards) is None:
            return self.rows
        if shards.ranks.distributed:
            raise ValueError("An ExactGP needs every row, but these are spread over ranks.")
        size = 16 * shards.num_rows * (self.rows.x.shape[1] + 5)
        limits.require_memory(size, "An ExactGP on every row", "Predict with the estimator.")
        return Rows.join([rows.target(self.number) for _, rows in shards.batches(self.device)])


def _empty_bulk(sample: Rows, bounds: Any, layout: str, seed: int, ranks: Ranks) -> Cells | Shards:
    survey = Survey(sample.x, standardised(sample.targets)[0], None, bounds, seed)
    like = sample[np.arange(0)]
    if not survey.wants_ladder(layout):
        return Shards(like, ranks)
    box = torch.stack(sample.x.aminmax(dim=0)).numpy()
    return Cells(like, like, box, aspect(survey)[0], ranks)
