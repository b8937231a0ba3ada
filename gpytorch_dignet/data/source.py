"""Training data as users hold them, perhaps on disk or across ranks. Only slices are copied."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_consistent_length
from torch.utils.data import DataLoader

from ..solver.ranks import Ranks
from .columns import Table, to_numpy
from .spool import Spool

CHUNK_ROWS = 1 << 18


def unloaded(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """Read a loader, or an iterator, of batches once. Anything else is returned as it is."""
    if not isinstance(X, DataLoader | Iterator):
        return X, y, sample_weight
    if y is not None or sample_weight is not None:
        raise ValueError("With a DataLoader, put y and any weights in its batches.")
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):  # a loader draws seeds
        spools: list[Spool] = []
        for batch in X:
            sizes = [len(spools)] if spools else [2, 3]
            if not isinstance(batch, list | tuple) or len(batch) not in sizes:
                raise ValueError("The batches must all be (X, y), or all be (X, y, sample_weight).")
            parts = [np.asarray(to_numpy(part)) for part in batch]
            check_consistent_length(*parts)
            if any(part.dtype.kind not in "biuf" for part in parts):
                raise ValueError("Batches must hold numbers. Pass other columns in one frame.")
            spools = spools or [stack.enter_context(Spool()) for _ in parts]
            for spool, part in zip(spools, parts, strict=True):
                spool.append(part)
        x, y, *weights = [spool.array() for spool in spools] or ([], [])
    return x, y, weights[0] if weights else None


@dataclass
class Data:
    """Rows with their targets (n, T) or labels (n,), and known noise (n, T) or none (n, 0)."""

    table: Table
    y: np.ndarray
    weights: np.ndarray
    known: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> Data:
        return Data(self.table[rows], self.y[rows], self.weights[rows], self.known[rows])

    @classmethod
    def join(cls, parts: Sequence[Data]) -> Data:
        first = parts[0].table
        tables = [part.table.aligned(first.names, first.kinds, "the first rank") for part in parts]
        columns = zip(*(table.columns for table in tables), strict=True)
        arrays = zip(*((part.y, part.weights, part.known) for part in parts), strict=True)
        table = dataclasses.replace(first, columns=[*map(np.concatenate, columns)])
        return cls(table, *map(np.concatenate, arrays))

    def notable(self) -> Data:
        """The rows with each column's ends and first gap, and the first row of each class."""
        rows = np.unique(self.y, return_index=True)[1].tolist() if self.y.ndim == 1 else []
        for column, kind in zip(self.table.columns, self.table.kinds, strict=True):
            if kind != "category":
                column = np.ascontiguousarray(column)
                ends = np.fmin.reduce(column), np.fmax.reduce(column)
                rows += [column.argmin(), *((column == end).argmax() for end in ends)]
        return self[np.unique(np.array(rows, dtype=np.intp))]


class Source:
    """The rows of all ranks that have any weight. ``data`` are this rank's, if it has some.

    Attributes:
        num_rows: over all ranks.
    """

    def __init__(self, data: Data | None, ranks: Ranks) -> None:
        self.data, self.ranks = data, ranks
        heaviest = max(ranks.each(lambda: float(data.weights.max()) if data else 0.0))
        if not heaviest:
            raise ValueError("There are no rows, or their sample weights are all zero.")
        self._least = 1e-15 * heaviest  # lighter rows are lost in rounding
        count = sum(np.count_nonzero(part.weights) for part in self.slices())
        self._first, self.num_rows = ranks.place(int(count))

    def slices(self) -> Iterator[Data]:
        """This rank's rows, with negligible weights set to zero."""
        if self.data:
            for at in range(0, len(self.data), CHUNK_ROWS):
                part = self.data[at : at + CHUNK_ROWS]
                yield dataclasses.replace(part, weights=part.weights * (part.weights > self._least))

    def chunks(self) -> Iterator[Data]:
        """This rank's rows that have weight."""
        for part in self.slices():
            if (used := part.weights > 0).any():
                yield part if used.all() else part[used]

    def sample(self, size: int, seed: int) -> Data:
        """All rows, or a uniform sample with the notable ones, however they are shared out."""
        if self.num_rows <= size:
            return Data.join(_flat(self.ranks.each(lambda: [*self.chunks()])))
        chosen = np.sort(np.random.default_rng(seed).choice(self.num_rows, size, replace=False))

        def pick() -> tuple[list[Data], list[Data]]:
            notable: list[Data] = []
            found, first = [], self._first
            for chunk in self.chunks():
                low, high = np.searchsorted(chosen, [first, first + len(chunk)])
                found.append(chunk[chosen[low:high] - first])
                notable = [Data.join([*notable, chunk.notable()]).notable()]
                first += len(chunk)
            return found, notable

        found, notable = map(_flat, zip(*self.ranks.each(pick), strict=True))
        return Data.join([*found, Data.join(notable).notable()])


def _flat(lists: Iterable[list[Data]]) -> list[Data]:
    return [*itertools.chain.from_iterable(lists)]
