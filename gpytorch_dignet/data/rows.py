"""Encoded training rows, and the merging of several into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from ..nets.geometry import Geometry


@dataclass
class Rows:
    """Rows, each of which may stand for several.

    Attributes:
        x: the places, (n, d).
        targets: the weighted mean at each, (n, T).
        weights: the total weight at each.
        known: the known noise variance of that mean, (n, T); (n, 0) for classes.
        squares: the weighted sum of squares about that mean, shaped like ``known``.
        counts: how many rows were merged.
    """

    x: Tensor
    targets: Tensor
    weights: Tensor
    known: Tensor
    squares: Tensor
    counts: Tensor

    @classmethod
    def single(cls, x: Tensor, targets: Tensor, weights: Tensor, known: Tensor) -> Rows:
        return cls(x, targets, weights, known, torch.zeros_like(known), torch.ones_like(weights))

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*map(torch.cat, zip(*(part.tensors() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.x)

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def __getitem__(self, index: Tensor | np.ndarray | slice) -> Rows:
        return Rows(*(tensor[index] for tensor in self.tensors()))

    def to(self, device: torch.device | str) -> Rows:
        return Rows(*(tensor.to(device) for tensor in self.tensors()))

    def target(self, number: int) -> Rows:
        targets, known, squares = (
            tensor[:, number, None] for tensor in (self.targets, self.known, self.squares)
        )
        return Rows(self.x, targets, self.weights, known, squares, self.counts)

    @property
    def typical_weight(self) -> float:
        """The median, unless nearly all the weight lies in a few rows."""
        return max(float(self.weights.median()), float(self.weights.mean()) / 4)

    def trusted_weights(self) -> Tensor:
        """The weights, lowered where a row's known noise is above the median's."""
        known = self.known * self.weights.unsqueeze(1)
        if not known.any():
            return self.weights
        typical = known.median(0).values.maximum(1e-4 * known.mean(0))
        shares = torch.where(typical > 0, (known + typical) / typical, 1).mean(1)
        return self.weights * shares.median() / shares

    def mostly_within(self, geometry: Geometry) -> bool:
        """Whether the nets have faded at no more than one row in a hundred."""
        return bool((geometry.input_map(self.x)[-1] > 0.3).double().mean() <= 0.01)

    def merged(self) -> Rows:
        """Sort the rows in a way that ignores how they came, and merge those at one place.

        That is exact, except for rows with their own noise, which are left as they are.
        """
        if self.known.any():
            return self
        low, high = self.x.aminmax(dim=0)
        mix = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, len(low)))
        scale, keys = mix / (high - low).clamp_min(1e-300), self.x.new_zeros(len(self))
        for column, start, factor in zip(self.x.T, low, scale, strict=True):
            keys += (column - start) * factor
        rows = self[np.argsort(keys.numpy())]
        return rows.pooled((rows.x[1:] != rows.x[:-1]).any(1).numpy())

    def pooled(self, breaks: np.ndarray) -> Rows:
        """Replace each run of rows by its centroid. ``breaks`` (n - 1,) are true between runs."""
        if breaks.all():
            return self
        starts, run = np.flatnonzero(np.r_[True, breaks]), np.r_[0, breaks.cumsum()]
        offsets = torch.from_numpy(np.r_[starts, len(self)])

        def total(values: Tensor) -> Tensor:
            return torch.segment_reduce(values, "sum", offsets=offsets)

        trust = self.trusted_weights()
        shares = (trust / total(trust)[run]).unsqueeze(1)

        def mean(values: Tensor) -> Tensor:
            first = values[starts]  # about this, so that equal values stay exactly as they were
            return first + total(shares * (values - first[run]))

        targets, kept = mean(self.targets), slice(self.squares.shape[1])
        deviations = self.targets[:, kept] - targets[run, kept]
        return Rows(
            mean(self.x),
            targets,
            1 / total(shares[:, 0].square() / self.weights),
            total(shares.square() * self.known),
            total(self.squares + trust.unsqueeze(1) * deviations.square()),
            total(self.counts),
        )
