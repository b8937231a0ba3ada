"""A net's Walsh coefficients as the Kronecker product of its axes' coefficients."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..primitives.layout import Layout

#: Keeps products of coefficients clear of float32's subnormal range, where arithmetic is slow.
_SMALLEST_SHARE = 1e-12


def reverse_digits(index: np.ndarray, digits: int) -> np.ndarray:
    """Swap between box order (coarsest digit highest) and Walsh order (coarsest lowest)."""
    return sum((((index >> a) & 1) << (digits - 1 - a) for a in range(digits)), 0 * index)


class KroneckerSpectrum:
    """Builds every net's normalised spectrum from one table of log coefficients per column.

    Each net is the outer product of two short halves, so autograd sees few, small operations.
    """

    def __init__(self, layout: Layout) -> None:
        self.max_digits = int(layout.digits.max())
        halves = []
        for columns, digits, axes in zip(
            layout.columns, layout.digits, layout.num_axes, strict=True
        ):
            cut = np.abs(digits.cumsum() - digits.sum() / 2).argmin() + 1
            halves += [self._terms(columns[s], digits[s]) for s in (slice(cut), slice(cut, axes))]
        self._sizes = [half.shape[1] for half in halves]
        depth = max(len(half) for half in halves)  # pad with coefficient 0, whose log is zero
        padded = [np.pad(half, [(0, depth - len(half)), (0, 0)]) for half in halves]
        self._index = torch.from_numpy(np.concatenate(padded, axis=1))

    def _terms(self, columns: np.ndarray, digits: np.ndarray) -> np.ndarray:
        """For each axis and each point of the grid, an index into the flattened table."""
        size = 1 << digits.sum()
        grid = np.indices(tuple(1 << digits)).reshape(len(digits), size)
        for row, column, count in zip(grid, columns, digits, strict=True):
            row[:] = (column << self.max_digits) + reverse_digits(row, count)
        return grid

    def __call__(self, log_coefficients: Tensor, weights: Tensor) -> list[Tensor]:
        """Turn a table (..., columns, 2 ** max_digits) into spectra that sum to ``weights``."""
        index = self._index.to(log_coefficients.device)
        logs = log_coefficients.flatten(-2).index_select(-1, index.flatten())
        logs = logs.unflatten(-1, index.shape).sum(-2)
        halves = [part.softmax(-1) + _SMALLEST_SHARE for part in logs.split(self._sizes, dim=-1)]
        return [
            ((weight[..., None] * high).unsqueeze(-1) @ low.unsqueeze(-2)).flatten(-2)
            for weight, high, low in zip(weights.unbind(-1), halves[::2], halves[1::2], strict=True)
        ]
