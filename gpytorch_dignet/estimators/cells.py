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
        box: the lows and highs, (2, d).
        log_lengths: the extra digits that each column merits.
        depth: the digits that name a cell.
    """

    rows: Rows
    box: np.ndarray
    log_lengths: np.ndarray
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

    def _with(self, parts: list[Rows]) -> Cells:
        rows = Rows.join(parts)
        ends = np.vstack([self.box, *(end.numpy() for end in rows.x.aminmax(dim=0))])
        cells = dataclasses.replace(self, box=np.stack([ends.min(0), ends.max(0)]))
        rows, shared = cells._sorted(rows)
        depth = int(np.count_nonzero(_occupied(shared, self.depth) <= MAX_CELLS)) - 1
        return dataclasses.replace(cells, rows=rows.pooled(shared < depth), depth=depth)

    def with_shared(self, rows: Rows) -> Cells:
        """Add rows that every rank has."""
        return self._with([self.rows, rows])

    def with_own(self, chunks: Iterable[Rows], ranks: Ranks) -> Cells:
        """Add the rows that each rank has of its own."""

        def pool() -> Cells:
            cells, waiting = dataclasses.replace(self, rows=self.rows[:0]), []
            for chunk in chunks:
                waiting.append(chunk)
                if sum(map(len, waiting)) >= MAX_CELLS:
                    cells, waiting = cells._with([cells.rows, *waiting]), []
            return cells._with([cells.rows, *waiting]) if waiting else cells

        parts = [part for part in (self, *ranks.each(pool)) if len(part.rows)]
        coarsest = min(parts, key=lambda part: part.depth)
        return coarsest if len(parts) == 1 else coarsest._with([part.rows for part in parts])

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
            return best, False
        # What varies within the finest cells measures the noise only if merging found them quiet.
        measured = (
            best is not rows and total > _LEAST_ROWS_PER_CELL * len(rows) and not rows.known.any()
        )
        level = measured * rows.squares.sum(0) / max(total - len(rows), 1)
        return dataclasses.replace(best, squares=torch.outer(best.counts - 1, level)), True


def _occupied(shared: np.ndarray, depth: int) -> np.ndarray:
    """The number of occupied cells with 0 to ``depth`` digits."""
    return 1 + np.r_[0, np.bincount(shared, minlength=depth)[:depth].cumsum()]


def _variation(rows: Rows) -> torch.Tensor:
    """The sum of squares within rows: of each target, or of all classes' indicators."""
    if rows.squares.shape[1]:
        return rows.squares.sum(0)
    return rows.weights @ (1 - rows.targets.square().sum(1, keepdim=True))
