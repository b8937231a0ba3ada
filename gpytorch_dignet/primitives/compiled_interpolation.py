"""The compiled gather and scatter of W, and entries of W K_UU W^T.

W is never stored. Its rows are rebuilt for ``BLOCK`` points at a time by loops that vectorise
across the points, which costs less than reading them back from memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from .runtime import compiled
from .simd import load, splat, store

Array = Any
BLOCK = 512
#: Rows that visit every net before the next rows start, so that their sums stay in cache.
SPAN = 128 * BLOCK
_ONE = (1.0,)


@compiled
def _workspace(nets: Any, like: Array) -> Any:
    corners = nets[0].shape[1] + 1
    index, weight = np.empty((corners, BLOCK), np.int32), np.empty((corners, BLOCK), like.dtype)
    return index, weight, np.empty_like(weight), np.empty(BLOCK)


@compiled(fastmath={"contract", "nnan", "nsz"}, _nrt=False)
def _stencil(points: Array, first: int, count: int, nets: Any, r: int, workspace: Any) -> int:
    """Fill the workspace's indices and weights for net ``r``; return the number of corners.

    Corner ``a`` of the simplex around a point steps along axis ``a`` and every axis with a larger
    fraction, and weighs ``a``'s fraction less the next smaller one. The last corner takes no step.
    """
    columns, digits, shifts, placements, gains, num_axes, _, linear = nets
    index, weight, fraction, u = workspace
    k = num_axes[r]
    last = k if linear else 0
    base, rest = index[last], weight[last]
    for i in range(count):
        base[i], rest[i] = 0, 0
    for a in range(k):
        extent = float((1 << digits[r, a]) - linear)
        offset, shift, part = placements[r, a, -1] * extent, np.int32(shifts[r, a]), fraction[a]
        for i in range(count):
            u[i] = offset
        for b in range(k):
            slope, column = placements[r, a, b] * extent, points[columns[r, b], first:]
            if slope != 0:
                for i in range(count):
                    u[i] += slope * column[i]
        for i in range(count):
            place = min(max(u[i], 0.0), extent)
            cell = np.int32(min(place, extent - 1))
            part[i] = place - cell
            base[i] += cell << shift
    zero = weight.dtype.type(0)
    for a in range(last):
        own, corner, below = fraction[a], index[a], weight[a]
        step = np.int32(1 << shifts[r, a])
        for i in range(count):
            corner[i], below[i], rest[i] = base[i] + step, zero, max(rest[i], own[i])
        for b in range(a):
            other, other_corner, other_below = fraction[b], index[b], weight[b]
            other_step = np.int32(1 << shifts[r, b])
            for i in range(count):
                earlier = other[i] >= own[i]
                corner[i] += other_step if earlier else np.int32(0)
                other_corner[i] += np.int32(0) if earlier else step
                below[i] = max(below[i], zero if earlier else other[i])
                other_below[i] = max(other_below[i], own[i] if earlier else zero)
    for i in range(count):
        fraction[last, i] = 1
    for a in range(last + 1):
        own, below = fraction[a], weight[a]
        if gains[r] < 0:
            for i in range(count):
                below[i] = own[i] - below[i]
        else:
            gain = points[gains[r], first:]
            for i in range(count):
                below[i] = (own[i] - below[i]) * gain[i]
    return last + 1


@compiled(forceinline=True)
def _term(table: Array, row: int, weight: float, lanes: Any) -> Any:
    return splat(weight, lanes) * load(table, row * len(lanes), lanes)


@compiled(forceinline=True)
def _add(array: Array, row: int, vector: Any, lanes: Any) -> None:
    store(array, row * len(lanes), load(array, row * len(lanes), lanes) + vector)


@compiled
def _gather(
    thread: int, threads: int, points: Array, nets: Any, tables: Array, out: Array, lanes: Any
) -> None:
    starts, workspace = nets[6], _workspace(nets, out)
    index, weight = workspace[:2]
    end = len(out) * (thread + 1) // threads
    for span in range(len(out) * thread // threads, end, SPAN):
        for r in range(len(starts) - 1):
            table = tables[starts[r] :]
            for first in range(span, min(span + SPAN, end), BLOCK):
                count = min(BLOCK, end - first)
                corners = _stencil(points, first, count, nets, r, workspace)
                for i in range(count):
                    total = splat(0, lanes)
                    for c in range(corners):
                        total = total + _term(table, index[c, i], weight[c, i], lanes)
                    _add(out, first + i, total, lanes)


@compiled(parallel=True)
def gather(threads: int, points: Array, nets: Any, tables: Array, out: Array, lanes: Any) -> None:
    """Add ``W @ tables`` to ``out``; threads share the rows."""
    if threads == 1:
        _gather(threads - 1, threads, points, nets, tables, out, lanes)
    else:
        for thread in prange(threads):
            _gather(np.int64(thread), threads, points, nets, tables, out, lanes)


@compiled
def _scatter(
    thread: int,
    threads: int,
    clear: bool,
    points: Array,
    nets: Any,
    values: Array,
    out: Array,
    lanes: Any,
) -> None:
    width, starts, workspace = len(lanes), nets[6], _workspace(nets, out)
    index, weight = workspace[:2]
    mine = range(thread, len(starts) - 1, threads)
    for span in range(0, max(len(values), 1), 2 * SPAN):
        for r in mine:
            table = out[starts[r] : starts[r + 1]]
            if clear and span == 0:
                for i in range(len(table)):
                    store(table, i * width, splat(0, lanes))
            for first in range(span, min(span + 2 * SPAN, len(values)), BLOCK):
                count = min(BLOCK, len(values) - first)
                corners = _stencil(points, first, count, nets, r, workspace)
                for i in range(count):
                    row = load(values, (first + i) * width, lanes)
                    for c in range(corners):
                        _add(table, index[c, i], splat(weight[c, i], lanes) * row, lanes)


@compiled(parallel=True)
def scatter(
    threads: int, points: Array, nets: Any, values: Array, out: Array, lanes: Any, clear: bool
) -> None:
    """Add ``W.T @ values`` to ``out``; threads share the nets, so no two write to one row."""
    if threads == 1:
        _scatter(threads - 1, threads, clear, points, nets, values, out, lanes)
    else:
        for thread in prange(threads):
            _scatter(np.int64(thread), threads, clear, points, nets, values, out, lanes)


@compiled
def _entries(
    thread: int, threads: int, left: Array, right: Array, nets: Any, column: Array, out: Array
) -> None:
    starts, ours, theirs = nets[6], _workspace(nets, out), _workspace(nets, out)
    (index, weight), (other, scale) = ours[:2], theirs[:2]
    end = len(out) * (thread + 1) // threads
    for first in range(len(out) * thread // threads, end, BLOCK):
        count, total = min(BLOCK, end - first), out[first:]
        for r in range(len(starts) - 1):
            table = column[starts[r] :]
            corners = _stencil(left, first, count, nets, r, ours)
            _stencil(right, first, count, nets, r, theirs)
            for a in range(corners):  # one-lane vectors, since hardware gathers are slower
                for i in range(count):
                    term = splat(0, _ONE)
                    for b in range(corners):
                        term = term + _term(table, index[a, i] ^ other[b, i], scale[b, i], _ONE)
                    _add(total, i, splat(weight[a, i], _ONE) * term, _ONE)


@compiled(parallel=True)
def entries(threads: int, left: Array, right: Array, nets: Any, column: Array, out: Array) -> None:
    """Add the kernel of each pair of points to ``out``, given K_UU's first columns."""
    if threads == 1:
        _entries(threads - 1, threads, left, right, nets, column, out)
    else:
        for thread in prange(threads):
            _entries(np.int64(thread), threads, left, right, nets, column, out)
