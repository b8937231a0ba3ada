"""The compiled product of tabulated digit series; see :mod:`.series` for the definition."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from .runtime import compiled

Array = Any
#: Where the first byte lies in 53 digits that are shifted left by 11, to fill eight bytes.
TOP_SHIFT = 56
_BLOCK = 4096
_ONE = np.uint64(1)


@compiled(fastmath={"contract"}, _nrt=False)
def _multiply(row: Array, column: Array, own: int, table: Array, depth: int) -> None:
    """Multiply ``row`` by one column's factors. ``table`` is flat, with an even count of bytes."""
    for i in range(len(column)):
        digits, value = np.uint64((own ^ column[i]) << 11), 0.0
        for c in range(depth - 1, 0, -2):
            pair = digits >> np.uint64(TOP_SHIFT - 8 * c)
            low = np.uint64(512 * c) + np.uint64(2) * np.uint8(pair)
            high = np.uint64(512 * c - 512) + np.uint64(2) * np.uint8(pair >> np.uint64(8))
            value = table[high] + table[high + _ONE] * (table[low] + table[low + _ONE] * value)
        row[i] *= value


@compiled
def _products(
    thread: int, threads: int, left: Array, right: Array, tables: Array, out: Array
) -> None:
    depth, flat = tables.shape[1], tables.reshape(len(tables), -1)
    size = min(_BLOCK, -(-right.shape[1] // threads))
    for first in range(thread * size, right.shape[1], threads * size):
        for q in range(left.shape[1]):
            row = out[q, first : first + size]
            row[:] = 1
            for j in range(len(right)):
                _multiply(row, right[j, first : first + size], left[j, q], flat[j], depth)


@compiled(parallel=True)
def products(threads: int, left: Array, right: Array, tables: Array, out: Array) -> None:
    if threads == 1:
        _products(threads - 1, threads, left, right, tables, out)
    else:
        for thread in prange(threads):
            _products(np.int64(thread), threads, left, right, tables, out)


@compiled(fastmath={"contract"})
def _adjoint(
    thread: int, threads: int, left: Array, right: Array, tables: Array, grad: Array, out: Array
) -> None:
    (d, n), depth, own = right.shape, tables.shape[1], out[thread]
    tails, before = np.zeros((d, depth + 1)), np.empty(d)
    for q in range(left.shape[1]):
        for i in range(n * thread // threads, n * (thread + 1) // threads):
            product = grad[q, i]
            for j in range(d):
                digits, value = (left[j, q] ^ right[j, i]) << 11, 0.0
                for c in range(depth - 1, -1, -1):
                    byte = np.uint8(digits >> (TOP_SHIFT - 8 * c))
                    tails[j, c] = value = tables[j, c, byte, 0] + tables[j, c, byte, 1] * value
                before[j], product = product, product * value
            after = 1.0
            for j in range(d - 1, -1, -1):
                digits, weight = (left[j, q] ^ right[j, i]) << 11, before[j] * after
                for c in range(depth):
                    byte = np.uint8(digits >> (TOP_SHIFT - 8 * c))
                    own[j, c, byte, 0] += weight
                    own[j, c, byte, 1] += weight * tails[j, c + 1]
                    weight *= tables[j, c, byte, 1]
                after *= tails[j, 0]


@compiled(parallel=True)
def adjoint(
    threads: int, left: Array, right: Array, tables: Array, grad: Array, out: Array
) -> None:
    """Add each thread's share of the gradient in the tables to its own slice of ``out``."""
    if threads == 1:
        _adjoint(threads - 1, threads, left, right, tables, grad, out)
    else:
        for thread in prange(threads):
            _adjoint(np.int64(thread), threads, left, right, tables, grad, out)
