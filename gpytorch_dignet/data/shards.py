"""Very many rows of a table, which stay with their rank and are read in passes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..solver import weight_space
from ..solver.ranks import Ranks
from .rows import Rows
from .spool import spooled


@dataclass(frozen=True)
class Shards:
    """This rank's rows, as matrices with the number of their first row among all ranks' rows.

    Attributes:
        like: no rows, in the shapes that all have.
    """

    like: Rows
    ranks: Ranks
    parts: tuple[tuple[int, np.ndarray], ...] = ()
    num_rows: int = 0

    @classmethod
    def of(cls, rows: Rows) -> Shards:
        """Rows that this process solves for alone."""
        return cls(rows[:0], Ranks()).with_shared(rows.to("cpu"))

    def with_shared(self, rows: Rows) -> Shards:
        """Add rows that every rank has."""
        return self.with_own([] if self.ranks.own else [rows])

    def with_own(self, chunks: Iterable[Rows]) -> Shards:
        """Add the rows that each rank has of its own."""
        kept: list[np.ndarray] = []
        matrices = (torch.column_stack(chunk.tensors()[:4]).numpy() for chunk in chunks)
        self.ranks.each(lambda: kept.append(spooled(matrices)))
        before, added = self.ranks.place(len(kept[0]))
        parts = (*self.parts, (self.num_rows + before, kept[0]))
        return dataclasses.replace(self, parts=parts, num_rows=self.num_rows + added)

    def newest(self) -> Tensor:
        """The places of at most a batch of the rows that this rank added last."""
        matrix, width = self.parts[-1][1], self.like.x.shape[1]
        spread = matrix[:: len(matrix) // weight_space.BATCH_ROWS + 1, :width]
        return torch.tensor(spread).view(-1, width)

    def batches(self, device: torch.device | str) -> Iterator[tuple[int, Rows]]:
        size, like = weight_space.BATCH_ROWS, self.like
        widths = [like.x.shape[1], like.targets.shape[1], 1, like.known.shape[1]]
        for first, matrix in self.parts:
            cuts = {0, *range(-first % size, len(matrix), size), len(matrix)}
            for start, stop in itertools.pairwise(sorted(cuts)):
                batch = torch.tensor(matrix[start:stop], device=device)
                x, targets, weights, known = batch.split(widths, dim=1)
                yield first + start, Rows.single(x, targets, weights[:, 0], known)
