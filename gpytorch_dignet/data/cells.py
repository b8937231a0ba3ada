"""Very many rows of coordinates, pooled in one pass into a bounded number of dyadic cells."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..nets.placement import deal_digits
from ..primitives.runtime import compiled
from ..solver.ranks import Ranks
from .rows import Rows

MAX_CELLS = 1 << 20
#: Cells with this many digits hold only rows that are at one place.
_ALL_DIGITS = 48
#: Cells are merged in pairs while their contrasts vary under this many times as much as noise.
_QUIET = 2
#: Merging for that reason stops at this many cells, and needs this many rows in each to pay.
_LEAST_CELLS, _LEAST_ROWS_PER_CELL = 30_000, 4


@compiled
def _interleave(codes: Any, axes: Any, shifts: Any) -> Any:
    keys = np.zeros(codes.shape[1], np.int64)
    for start in range(0, len(keys), 2048):
        part = keys[start : start + 2048]
        for t, axis in enumerate(axes):
            code, shift = codes[axis, start:], shifts[t]
            for i in range(len(part)):
                part[i] = 2 * part[i] + ((code[i] >> shift) & 1)
    return keys


@dataclass(frozen=True)
class Cells:
    """The centroids of rows in the finest cells of which at most ``MAX_CELLS`` are occupied.

    They do not depend on the order of the rows, or on how ranks share them.

    Attributes:
        strays: rows far from the rest, kept as they are so that the cells stay fine.
        box: the lows and highs, (2, d).
        log_lengths: the extra digits that each column merits.
        depth: the digits that name a cell.
    """

    rows: Rows
    strays: Rows
    box: np.ndarray
    log_lengths: np.ndarray
    ranks: Ranks
    depth: int = _ALL_DIGITS

    def _sorted(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Sort by cell, and count the leading digits that each row shares with the next."""
        digits = np.stack([deal_digits(self.log_lengths, t) for t in range(self.depth + 1)])
        axes, (low, high) = np.diff(digits, axis=0).argmax(1), self.box[..., None]
        unit = (rows.x.numpy().T - low) / np.where(high > low, high - low, 1)
        codes = (unit * 2.0**_ALL_DIGITS).clip(0, 2**_ALL_DIGITS - 1).astype(np.int64, order="C")
        keys = _interleave(codes, axes, _ALL_DIGITS - digits[np.arange(self.depth) + 1, axes])
        order = np.argsort(keys)
        keys = keys[order]
        return rows[order], self.depth - np.frexp(keys[1:] ^ keys[:-1])[1]

    def reaching(self, sample: np.ndarray) -> Cells:
        """Widen the box to where a sample of all the rows lies, leaving out any far outliers."""
        low, high = np.quantile(sample, [0.005, 0.995], axis=0)
        near = sample.clip(low - (high - low) / 2, high + (high - low) / 2)
        ends = np.vstack([self.box, np.where(near == sample, sample, low)])
        return dataclasses.replace(self, box=np.stack([ends.min(0), ends.max(0)]))

    def with_shared(self, *parts: Rows) -> Cells:
        """Add rows that every rank has."""
        rows, (low, high) = Rows.join([self.rows, self.strays, *parts]), torch.tensor(self.box)
        slack = 1e-9 * (high - low)  # for the rounding of centroids
        inside = ((rows.x >= low - slack) & (rows.x <= high + slack)).all(1)
        strays, (rows, shared) = rows[~inside], self._sorted(rows if inside.all() else rows[inside])
        depth = int(np.count_nonzero(_occupied(shared, self.depth) <= MAX_CELLS)) - 1
        return dataclasses.replace(
            self, rows=rows.pooled(shared < depth), strays=strays, depth=depth
        )

    def with_own(self, chunks: Iterable[Rows]) -> Cells:
        """Add the rows that each rank has of its own."""
        empty = dataclasses.replace(self, rows=self.rows[:0], strays=self.strays[:0])

        def pool() -> Cells:
            cells, waiting = empty, []
            for chunk in chunks:
                waiting.append(chunk)
                if sum(map(len, waiting)) >= MAX_CELLS:
                    cells, waiting = cells.with_shared(*waiting), []
            return cells.with_shared(*waiting) if waiting else cells

        parts = [
            part for part in (self, *self.ranks.each(pool)) if len(part.rows) or len(part.strays)
        ]
        if len(parts) == 1:
            return parts[0]
        coarsest = dataclasses.replace(empty, depth=min(part.depth for part in parts))
        return coarsest.with_shared(*(rows for part in parts for rows in (part.rows, part.strays)))

    def for_fitting(self) -> tuple[Rows, bool]:
        """Merge on while that loses little but noise. Also says if unequal places were pooled.

        A subset of such rows shows the signal that all the rows together resolve.
        """
        rows, shared = self._sorted(self.rows)
        occupied, total = _occupied(shared, self.depth), float(rows.counts.sum())
        best, depth, noise = rows, self.depth, _variation(rows)
        while len(coarser := np.flatnonzero(occupied <= 0.75 * len(best))):
            if occupied[coarser[-1]] < _LEAST_CELLS:
                break
            merged = best.pooled(shared[shared < depth] < coarser[-1])
            variation, freedom = _variation(merged), total - len(best)
            contrast = (variation - noise) / (len(best) - len(merged))
            if freedom > 0.1 * total and (contrast > _QUIET * noise / freedom).any():
                break
            best, depth, noise = merged, int(coarser[-1]), variation
        if total < _LEAST_ROWS_PER_CELL * len(best):
            best, depth = rows, self.depth
        if depth == _ALL_DIGITS:
            return Rows.join([best, self.strays]), False
        # What varies within the finest cells measures the noise only if merging found them quiet.
        crowded = total > _LEAST_ROWS_PER_CELL * len(rows)
        measured = best is not rows and crowded and not rows.known.any()
        level = measured * rows.squares.sum(0) / max(total - len(rows), 1)
        best = dataclasses.replace(best, squares=torch.outer(best.counts - 1, level))
        return Rows.join([best, self.strays]), True


def _occupied(shared: np.ndarray, depth: int) -> np.ndarray:
    """The number of occupied cells with 0 to ``depth`` digits."""
    return 1 + np.r_[0, np.bincount(shared, minlength=depth)[:depth].cumsum()]


def _variation(rows: Rows) -> torch.Tensor:
    """The sum of squares within rows: of each target, or of all classes' indicators."""
    if rows.squares.shape[1]:
        return rows.squares.sum(0)
    return rows.weights @ (1 - rows.targets.square().sum(1, keepdim=True))
