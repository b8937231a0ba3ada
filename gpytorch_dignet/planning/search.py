"""Choosing box shapes from data: digits are dealt greedily, to boosted residuals.

A net's boxes are the leaves of a tree that makes the same split throughout each level. The next
digit goes to the feature whose split explains most beyond chance, which is the energy of the
residual's new Walsh coefficients. Later nets see what earlier ones left.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..nets.construction import MAX_AXES
from ..primitives.runtime import compiled

Array = Any
MAX_AXIS_DIGITS = 10
#: Targets are mixed down to this many random combinations for each net.
_PROJECTIONS = 3
#: Noise on the log gains, so that near ties fall differently in each net.
_JITTER = 0.5
#: The share of the boosted targets that all the nets together remove, in e-folds.
_TOTAL_RATE = 3.0
_MAX_TRIPLE_FEATURES = 150


def digit_caps(features: np.ndarray) -> np.ndarray:
    """The digits that each feature (row) can use: enough for its distinct values, or none."""
    distinct = 1 + np.count_nonzero(np.diff(np.sort(features, axis=1), axis=1) > 1e-9, axis=1)
    return np.minimum(np.ceil(np.log2(distinct)), MAX_AXIS_DIGITS).astype(np.int64)


@compiled(fastmath=True)
def _split_gains(codes: Array, masks: Array, box: Array, residual: Array) -> Any:
    """Return each feature's explained squares less their mean by chance, and that chance's scale.

    ``codes`` is (n, D), and ``masks`` picks each feature's next digit, or none.
    """
    slots, used = np.full(box.max() + 1, -1), 0
    for b in box:
        if slots[b] < 0:
            slots[b], used = used, used + 1
    d = len(masks)
    gains, variance, largest = np.zeros(d), 0.0, 0.0
    for values in residual:
        moments = np.zeros((used, 3))
        ones, sums = np.zeros((used, d), np.float32), np.zeros((used, d), np.float32)
        for i, value in enumerate(values):
            k = slots[box[i]]
            moments[k, 0] += 1
            moments[k, 1] += value
            moments[k, 2] += float(value) ** 2
            for j in range(d):
                digit = np.float32(codes[i, j] & masks[j] != 0)
                ones[k, j] += digit
                sums[k, j] += digit * value
        for k in range(used):
            count, total, squares = moments[k]
            if count > 2:
                spread = max(squares - total**2 / count, 0) / (count - 1)
                variance, largest = variance + spread**2, max(largest, spread)
                for j in range(d):
                    if 0 < ones[k, j] < count:
                        contrast = sums[k, j] - total * ones[k, j] / count
                        gains[j] += contrast**2 / (ones[k, j] * (1 - ones[k, j] / count)) - spread
    return gains, variance, largest


def _product_terms(features: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """Find pairs and triples whose product explains the residual, though no one column need."""
    z = torch.tensor(features[:, :6000], dtype=torch.float32)
    z = torch.cat([z - z.mean(1, keepdim=True), torch.ones_like(z[:1])])
    r, d = torch.tensor(residual[:6000], dtype=torch.float32), len(features)
    found = []
    for first in range(d + 1) if d <= _MAX_TRIPLE_FEATURES else [d]:
        rest = z[: min(first, d)]
        terms = rest * (r * z[first])
        scores = (terms @ rest.T).square() / (terms.square() @ rest.square().T + 1e-30)
        if len(rest) > 1:
            best = int(scores.triu(1).argmax())
            found.append((float(scores.triu(1).max()), [first, *divmod(best, len(rest))]))
    threshold = 2 * math.log(100 * d**3)
    strongest = [columns for score, columns in sorted(found)[::-1][:3] if score > threshold]
    return [np.array([j for j in columns if j < d]) for columns in strongest]


class ShapeSearch:
    """Deals shapes for features (D, n) in the unit cube and centred targets (n, T).

    Attributes:
        relevant: the features that have had a split too good for chance.
        residual: what the boxes so far leave of the targets, (T, n).
    """

    def __init__(
        self, rng: np.random.Generator, features: np.ndarray, targets: np.ndarray, caps: np.ndarray
    ) -> None:
        self._rng, self._features, self._caps = rng, features.astype(np.float32), caps
        self.residual = np.array(targets.T, dtype=np.float32, order="C")
        self.relevant = np.zeros(len(features), dtype=bool)

    def shapes(self, count: int, digits: int) -> list[np.ndarray]:
        rate, seeds, shapes = _TOTAL_RATE / max(count, 6), [], []
        for number in range(count):
            if number == 1 and np.count_nonzero(self._caps) > 4:
                usable = np.flatnonzero(self._caps)
                terms = _product_terms(self._features[usable], self._project()[0])
                seeds = [usable[columns] for columns in terms]
            # Every other net keeps to features with evidence; the rest may find more.
            narrow = number % 2 and self.relevant.any()
            seed = seeds.pop(0).tolist() if seeds else []
            self.relevant[seed] = True
            caps = self._caps * self.relevant if narrow else self._caps
            shapes.append(self._deal(digits, caps, seed, rate))
        return shapes

    def _project(self) -> np.ndarray:
        if len(self.residual) <= _PROJECTIONS:
            return self.residual
        mix = self._rng.normal(size=(_PROJECTIONS, len(self.residual)))
        return mix.astype(np.float32) @ self.residual

    def _deal(self, digits: int, caps: np.ndarray, seed: list[int], rate: float) -> np.ndarray:
        rng, (d, n) = self._rng, self._features.shape
        spare = rng.uniform(0, 0.25, (d, 1)).astype(np.float32)
        placed = self._features * (1 - spare) + spare * rng.random((d, 1), dtype=np.float32)
        codes = (placed * (2**MAX_AXIS_DIGITS - 1)).T.astype(np.int16, order="C")
        shape, box = np.zeros(d, dtype=np.int64), np.zeros(n, dtype=np.int32)
        projected, left, chance = self._project(), self.residual.copy(), math.log(50 * d)
        for level in range(digits):
            allowed = (shape < caps) & ((shape > 0) | (np.count_nonzero(shape) < MAX_AXES))
            if not len(open_ := np.flatnonzero(allowed)):
                break
            masks = (allowed << np.maximum(MAX_AXIS_DIGITS - 1 - shape, 0)).astype(np.int16)
            gains, variance, largest = _split_gains(codes, masks, box, projected)
            # Laurent and Massart's bound on a weighted sum of chi-squared variables.
            self.relevant |= gains > 2 * math.sqrt(variance * chance) + 2 * largest * chance
            scores = (gains * np.exp(_JITTER * rng.normal(size=d)))[open_]
            j = seed.pop() if seed else open_[np.lexsort([shape[open_], -scores])[0]]
            shape[j] += 1
            box = 2 * box + ((codes[:, j] >> (MAX_AXIS_DIGITS - shape[j])) & 1)
            if level % 3 == 2:  # shrunken box means, coarse to fine
                counts = np.bincount(box) + 3.0
                left -= np.stack([(np.bincount(box, row) / counts)[box] for row in left])
        self.residual += rate * (left - self.residual)
        return shape
