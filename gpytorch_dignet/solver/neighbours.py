"""Each row's nearest earlier rows, in a random order: the pattern of a sparse inverse Cholesky."""

from __future__ import annotations

import hashlib
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial import cKDTree

from ..primitives.layout import Layout
from ..primitives.runtime import compiled
from .covariance import NetCovariance

Array = Any


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Rows sorted in space, which makes memory access local, and their conditioning sets.

    ``sets[i]`` lists the neighbours of sorted row ``i``, then ``i`` itself. A row with too few
    neighbours repeats itself in their place.
    """

    order: np.ndarray  # (n,)
    sets: np.ndarray  # (n, count + 1)

    @classmethod
    def find(cls, locations: np.ndarray, count: int) -> Neighbours:
        n, quick = len(locations), {"balanced_tree": False, "compact_nodes": False}
        order = cKDTree(locations, **quick).indices
        locations, shuffled = locations[order], np.random.default_rng(0).permutation(n)
        rank = np.argsort(shuffled)
        sets = np.repeat(np.arange(n, dtype=np.int32)[:, None], count + 1, axis=1)
        stop = n
        while stop > 1:  # search the rows that come last among all those up to them
            start = stop * 2 // 3 if stop > 4 * count else 0
            pool, rows = np.sort(shuffled[:stop]), np.sort(shuffled[start:stop])
            reach = math.ceil(1.5 * count) + 1 if start else stop
            tree = cKDTree(locations[pool], **quick)
            found = tree.query(locations[rows], reach, eps=0.5, workers=torch.get_num_threads())[1]
            _keep_earlier(pool[found], rows, rank, sets)
            stop = start
        return cls(order, sets)


_last_found: weakref.WeakKeyDictionary[Layout, tuple[bytes, Neighbours]]
_last_found = weakref.WeakKeyDictionary()


def _locations(nets: NetCovariance) -> np.ndarray:
    layout = nets.layout
    slopes = layout.placements[..., :-1] * ((1 << layout.digits) - 1)[..., None]
    density = np.bincount(layout.columns.ravel(), np.abs(slopes).sum(1).ravel())
    features = nets.points.numpy(force=True)[: len(density)]
    used = (density > 0) & (np.ptp(features, axis=1) > 0)
    used[0] |= not used.any()
    return features[used].T * density[used]


def find_neighbours(terms: list[NetCovariance], count: int) -> Neighbours:
    """Search in the metric of the nets' resolution.

    A training loop asks about the same rows at each step, so each layout keeps its last answer.
    """
    layout, locations = terms[0].layout, np.ascontiguousarray(np.hstack([*map(_locations, terms)]))
    key = hashlib.sha256(locations.data).digest()
    last = _last_found.get(layout)
    if last is None or last[0] != key or last[1].sets.shape[1] != count + 1:
        last = _last_found[layout] = key, Neighbours.find(locations, count)
    return last[1]


@compiled
def _keep_earlier(found: Array, rows: Array, rank: Array, sets: Array) -> None:
    for i, row in enumerate(rows):
        kept = 0
        for other in found[i]:
            if rank[other] < rank[row] and kept < sets.shape[1] - 1:
                sets[row, kept] = other
                kept += 1


@compiled
def distinct_pairs(sets: Array) -> tuple[Array, Array]:
    """Return the distinct pairs (2, p) within the sets, and where each pair of each set is."""
    count, size = sets.shape
    most = count * size * (size + 1) // 2
    mask = (2 << int(math.log2(most + 1))) - 1
    slots, pairs = np.full(mask + 1, -1, np.int32), np.empty((most, 2), np.int32)
    where, found = np.empty((size, size, count), np.int32), 0
    for i in range(count):
        for a in range(size):
            for b in range(a + 1):
                low, high = min(sets[i, a], sets[i, b]), max(sets[i, a], sets[i, b])
                slot = ((low * 0x9E3779B1 + high) * 0x2545F491 >> 16) & mask
                while slots[slot] >= 0:
                    if pairs[slots[slot], 0] == low and pairs[slots[slot], 1] == high:
                        break
                    slot = (slot + 1) & mask
                if slots[slot] < 0:
                    slots[slot], pairs[found, 0], pairs[found, 1] = found, low, high
                    found += 1
                where[a, b, i] = where[b, a, i] = slots[slot]
    return pairs[:found].T, where
