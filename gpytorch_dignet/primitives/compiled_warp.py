"""The compiled piecewise linear map of each column."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from .runtime import compiled

Array = Any
_BLOCK = 512


@compiled(fastmath={"contract"})
def _warp(thread: int, threads: int, knots: Array, levels: Array, slopes: Array, x: Array) -> None:
    """Counting the knots below a value vectorises, which a binary search does not."""
    pieces = np.empty(_BLOCK, np.int64)
    for j in range(thread, len(x), threads):
        for start in range(0, x.shape[1], _BLOCK):
            part = x[j, start : start + _BLOCK]
            pieces[:] = 0
            for knot in knots[j, 1:-1]:
                for i in range(len(part)):
                    pieces[i] += part[i] > knot
            for i in range(len(part)):
                k = np.uint64(pieces[i])
                part[i] = (part[i] - knots[j, k]) * slopes[j, k] + levels[j, k]


@compiled(parallel=True)
def warp_(threads: int, knots: Array, levels: Array, slopes: Array, x: Array) -> None:
    """Map the rows of ``x`` (columns, n) in place; threads share them."""
    if threads == 1:
        _warp(threads - 1, threads, knots, levels, slopes, x)
    else:
        for thread in prange(threads):
            _warp(np.int64(thread), threads, knots, levels, slopes, x)
