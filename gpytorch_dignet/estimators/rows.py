"""Merging rows at the same place, which is exact, and pooling dense rows, which is nearly so."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from ..nets.construction import MAX_COORDINATES
from ..nets.geometry import Geometry

_POOLING_ROWS, _MAX_CELLS = 1 << 17, 1 << 20
#: Several nets together resolve more than the finest one does.
_LEAST_CELLS_PER_BOX, _MOST_CELLS_PER_BOX = 8, 64


@dataclass
class Rows:
    """Distinct rows, in an order that does not depend on the order in which they came.

    Attributes:
        x: the places, (n, d).
        targets: the weighted mean at each, (n, T).
        weights: the total weight at each.
        squares: the weighted sum of squares about that mean, (n, T); (n, 0) if not wanted.
        counts: how many rows were merged.
    """

    x: Tensor
    targets: Tensor
    weights: Tensor
    squares: Tensor
    counts: Tensor

    @classmethod
    def single(cls, x: Tensor, targets: Tensor, weights: Tensor) -> Rows:
        return cls(x, targets, weights, torch.zeros_like(targets), torch.ones_like(weights))

    def __len__(self) -> int:
        return len(self.x)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def __getitem__(self, index: Tensor | np.ndarray) -> Rows:
        return Rows(*(tensor[index] for tensor in self._tensors()))

    def __add__(self, other: Rows) -> Rows:
        return Rows(*map(torch.cat, zip(self._tensors(), other._tensors(), strict=True)))

    def to(self, device: torch.device | str) -> Rows:
        return Rows(*(tensor.to(device) for tensor in self._tensors()))

    @property
    def typical_weight(self) -> float:
        """The median, unless nearly all the weight lies in a few rows."""
        return max(float(self.weights.median()), float(self.weights.mean()) / 4)

    def mostly_within(self, geometry: Geometry) -> bool:
        """Whether the nets have faded at no more than one row in a hundred."""
        sample = self.x[:: len(self) // 100_000 + 1]
        return bool((geometry.input_map(sample)[-1] > 0.3).double().mean() <= 0.01)

    def merged(self) -> Rows:
        low, high = self.x.aminmax(dim=0)
        mix = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, len(low)))
        scale, keys = mix / (high - low).clamp_min(1e-300), self.x.new_zeros(len(self))
        for column, start, factor in zip(self.x.T, low, scale, strict=True):
            keys += (column - start) * factor
        rows = self[np.argsort(keys.numpy())]
        new = torch.cat([torch.ones(1, dtype=torch.bool), (rows.x[1:] != rows.x[:-1]).any(1)])
        return (
            rows if new.all() else rows._pooled(new.cumsum(0) - 1, rows.x[new], rows.targets[new])
        )

    def pooled(self, geometry: Geometry) -> Rows:
        """Replace many low-dimensional rows by their centroids in cells finer than any net's.

        The nets' functions are linear within their own boxes, so little is lost. Up to two million
        rows are left as they are unless fine enough cells would halve them.
        """
        layout, input_map, d = geometry.layout[:-1], geometry.input_map, self.x.shape[1]
        if len(self) < _POOLING_ROWS or input_map.num_features > MAX_COORDINATES:
            return self
        slopes = np.linalg.norm(
            layout.placements[..., :-1] * (1 << layout.digits)[..., None], axis=1
        )
        counts = np.ones(input_map.num_features)
        np.maximum.at(counts, layout.columns, slopes)
        cells = min(_MOST_CELLS_PER_BOX * counts.prod(), _MAX_CELLS, len(self) / 2)
        if cells < _LEAST_CELLS_PER_BOX * counts.prod() and len(self) <= 2 * _MAX_CELLS:
            return self
        split = counts[:d] > 1
        counts = np.where(split, counts[:d] * (cells / counts.prod()) ** (1 / split.sum()), 1)
        counts = np.maximum(np.floor(counts), 1)
        sizes, strides = self.x.new_tensor(counts), self.x.new_tensor(np.cumprod(counts) / counts)
        parts = (input_map(part) for part in self.x.split(1 << 18))
        located = [
            (strides @ (p[:d].T * sizes).floor().minimum(sizes - 1).T, p[-1] > 0) for p in parts
        ]
        cell, outside = (torch.cat(part) for part in zip(*located, strict=True))
        cell = torch.where(
            outside, outside.cumsum(0) + int(counts.prod()), cell.long()
        )  # kept singly
        group = (torch.bincount(cell) > 0).cumsum(0)[cell] - 1
        weights = torch.bincount(group, self.weights)
        sums = [torch.bincount(group, self.weights * column) for column in self.x.T]
        centre = self.targets.new_zeros(len(weights), self.targets.shape[1])
        return self._pooled(group, torch.stack(sums, dim=1) / weights.unsqueeze(1), centre)

    def _pooled(self, group: Tensor, x: Tensor, centre: Tensor) -> Rows:
        """Pool rows about ``centre``, so that equal targets stay exactly as they were."""

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(len(x), *values.shape[1:]).index_add_(0, group, values)

        weights, each = total(self.weights), self.weights.unsqueeze(1)
        means = centre + total(each * (self.targets - centre[group])) / weights.unsqueeze(1)
        kept = slice(self.squares.shape[1])
        squares = total(self.squares + each * (self.targets[:, kept] - means[group, kept]).square())
        return Rows(x, means, weights, squares, total(self.counts))
