"""Random placements of nets over the unit cube, so that their knots and kinks do not line up."""

from __future__ import annotations

import numpy as np
from scipy.stats import special_ortho_group

from ..primitives.layout import Net


def _place(rng: np.random.Generator, axes: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """Scale the directions so that the cube fills all but ``spare`` of each, at a random offset."""
    slopes = axes * ((1 - spare) / np.abs(axes).sum(1))[:, None]
    return np.c_[slopes, spare * rng.random(len(axes)) - np.minimum(slopes, 0).sum(1)]


def table_net(rng: np.random.Generator, shape: np.ndarray) -> Net:
    """A net with ``shape[j]`` digits for feature j, each axis stretched, shifted and mirrored."""
    columns = np.flatnonzero(shape)
    digits, count = shape[columns], len(columns)
    spare = np.maximum(rng.uniform(0.3, 1, count) / (2.0**digits - 1), rng.uniform(0, 0.25, count))
    mirror = np.diag(rng.choice([-1.0, 1.0], count))
    return Net(columns.tolist(), digits.tolist(), _place(rng, mirror, spare * (digits > 1)))


def deal_digits(log_lengths: np.ndarray, total: int) -> np.ndarray:
    """Give each digit in turn to the axis whose boxes are longest."""
    digits = np.zeros(len(log_lengths), dtype=np.int64)
    for _ in range(total):
        digits[np.argmax(log_lengths - digits)] += 1
    return digits


def rung_net(rng: np.random.Generator, aspect: np.ndarray, total: int, turn: bool) -> Net:
    """A net of ``2 ** total`` points whose boxes are cubes once column j is scaled by ``aspect``.

    A full rotation wastes points in the corners, so without ``turn`` the net is only tilted.
    """
    columns = np.flatnonzero(deal_digits(np.log2(aspect), total))
    count = len(columns)
    if turn and count > 1 and aspect[columns].max() < 4 * aspect[columns].min():
        rotation = special_ortho_group.rvs(count, random_state=rng)
    else:
        tilt = 0.05 * rng.normal(size=(count, count)) * aspect[columns].min() / aspect[columns]
        rotation = np.diag(rng.choice([-1.0, 1.0], count)) + tilt
    axes = rotation * aspect[columns]
    lengths = np.log2(np.abs(axes).sum(1)) + rng.uniform(0, 0.01, count)
    digits = 1 + deal_digits(lengths - 1, total - count)
    spare = np.minimum(rng.uniform(0, 0.25, count) + 0.5**digits, 0.5)
    return Net(columns.tolist(), digits.tolist(), _place(rng, axes, spare))
