"""The compiled Walsh-Hadamard transform: radix 8, depth first, so most passes stay in cache.

Arrays are flat. A segment holds ``width`` interleaved columns, so its stages have strides
``width, 2 * width, ...`` up to half its size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from .runtime import compiled
from .simd import butterflies, cache_line, load, splat, store

Array = Any


@compiled(inline="always")
def _four(a: Any, b: Any, c: Any, d: Any) -> Any:
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@compiled
def _store_eight(x: Array, i: int, step: int, low: Any, high: Any) -> None:
    for k in range(4):
        store(x, i + k * step, low[k] + high[k])
        store(x, i + (k + 4) * step, low[k] - high[k])


@compiled
def _load_four(x: Array, i: int, step: int, lanes: Any) -> Any:
    a, b = load(x, i, lanes), load(x, i + step, lanes)
    return _four(a, b, load(x, i + 2 * step, lanes), load(x, i + 3 * step, lanes))


@compiled
def _stages(x: Array, start: int, stop: int, step: int, radix: int, lanes: Any) -> None:
    """Mix ``radix`` runs, ``step`` apart, of which ``start:stop`` is the first."""
    for i in range(start, stop, len(lanes)):
        if radix == 8:
            low, high = _load_four(x, i, step, lanes), _load_four(x, i + 4 * step, step, lanes)
            _store_eight(x, i, step, low, high)
        elif radix == 4:
            mixed = _load_four(x, i, step, lanes)
            for k in range(4):
                store(x, i + k * step, mixed[k])
        else:
            a, b = load(x, i, lanes), load(x, i + step, lanes)
            store(x, i, a + b)
            store(x, i + step, a - b)


@compiled
def _load_leaf(x: Array, i: int, scale: Any, width: int, lanes: Any) -> Any:
    n = len(lanes)
    a, b = load(x, i, lanes) * scale, load(x, i + n, lanes) * scale
    c, d = load(x, i + 2 * n, lanes) * scale, load(x, i + 3 * n, lanes) * scale
    if width < n:
        a, b = butterflies(a, width), butterflies(b, width)
        c, d = butterflies(c, width), butterflies(d, width)
    return _four(a, b, c, d)


@compiled
def _short_segment(source: Array, x: Array, start: int, size: int, width: int, scale: Any) -> None:
    for i in range(start, start + size):
        x[i] = source[i] * scale
    while width < size:
        for block in range(start, start + size, 2 * width):
            for i in range(block, block + width):
                x[i], x[i + width] = x[i] + x[i + width], x[i] - x[i + width]
        width *= 2


@compiled
def _segment(
    source: Array, x: Array, start: int, size: int, width: int, scale: float, lanes: Any
) -> None:
    n = len(lanes)
    leaf = 8 * n
    if size < leaf:
        _short_segment(source, x, start, size, width, scale)
        return
    factor = splat(scale, lanes)
    for done in range(leaf, size + 1, leaf):
        i = start + done - leaf
        low = _load_leaf(source, i, factor, width, lanes)
        high = _load_leaf(source, i + 4 * n, factor, width, lanes)
        if width <= n:
            _store_eight(x, i, n, low, high)
        else:  # a row spans two vectors, which must not mix
            for k in range(8):
                store(x, i + k * n, load(source, i + k * n, lanes) * factor)
            _stages(x, i, i + width, width, leaf // width, lanes)
        step = leaf
        while step < size:  # finish every larger block that this leaf completes
            block = min(8 * step, size)
            if done & (block - 1):
                break
            first = start + done - block
            _stages(x, first, first + step, step, 8 if block == 8 * step else block // step, lanes)
            step = block


@compiled
def rows(source: Array, size: int) -> Array:
    """Return the orthonormal transform of each run of ``size`` elements, on this thread."""
    memory = np.empty(len(source) + 16, source.dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // source.itemsize
    x = memory[skip : skip + len(source)]
    for start in range(0, len(source), size):
        _segment(source, x, start, size, np.int64(1), 1 / np.sqrt(size), cache_line(source))
    return x


@compiled
def _share(
    phase: int, thread: int, threads: int, source: Array, x: Array, starts: Array, *options: Any
) -> None:
    """One thread's part: whole segments, or a slice of each segment too long to leave to one."""
    width, scale, lanes = options
    parts = 2 if threads <= 2 else 4 if threads <= 4 else 8
    for segment in range(len(starts) - 1):
        start, size = starts[segment] * width, (starts[segment + 1] - starts[segment]) * width
        if threads > 1 and size >= 1 << 14 and 2 * threads * size > x.size:
            step = size // parts
            for part in range(thread, parts, threads):
                if phase == 0:
                    _segment(source, x, start + part * step, step, width, scale, lanes)
                else:
                    first = start + part * step // parts
                    _stages(x, first, first + step // parts, step, parts, lanes)
        elif phase == 0 and (start + size // 2) * threads // x.size == thread:
            _segment(source, x, start, size, width, scale, lanes)


@compiled(parallel=True)
def transform(
    threads: int, source: Array, x: Array, starts: Array, width: int, scale: float, lanes: Any
) -> None:
    """Set ``x`` to ``scale`` times the transform of each segment of ``source``, which may be ``x``.

    Segment ``s`` holds rows ``starts[s]:starts[s + 1]``.
    """
    for phase in range(2 if threads > 1 else 1):
        if threads == 1:
            _share(phase, threads - 1, threads, source, x, starts, width, scale, lanes)
        else:
            for thread in prange(threads):
                _share(phase, np.int64(thread), threads, source, x, starts, width, scale, lanes)
