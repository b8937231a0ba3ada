"""Putting a given digital net into box order, by linear algebra over GF(2)."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..primitives.layout import MAX_DIGITS
from .walsh import PRECISION


def count_digits(net_size: int) -> int:
    """Return m for a net of ``2 ** m`` points."""
    size = operator.index(net_size)
    if size < 2 or size & (size - 1):
        lower = 1 << max(size.bit_length() - 1, 1)
        raise ValueError(f"net_size must be a power of two, such as {lower}, not {size}.")
    if size > 1 << MAX_DIGITS:
        raise ValueError(f"net_size is limited to 2**{MAX_DIGITS}, but is {size}.")
    return size.bit_length() - 1


def net_digits(net: Any, net_size: int | None) -> np.ndarray:
    """Return the points (M, d) of a qmcpy net, or of an array in [0, 1), as integer digits."""
    if hasattr(net, "gen_samples"):
        import qmcpy  # slow to import, and already loaded by whoever made the net

        if not isinstance(net, qmcpy.DigitalNetB2):
            raise ValueError(f"{type(net).__name__} is not a digital net. Use qmcpy.DigitalNetB2.")
        if net_size is None:
            raise ValueError("A qmcpy net needs net_size, a power of two.")
        binary = net.gen_samples(1 << count_digits(net_size), return_binary=True, warn=False)
        spare = int(net.t) - PRECISION
        digits = binary >> np.uint64(spare) if spare > 0 else binary << np.uint64(-spare)
    else:
        points = np.asarray(net, dtype=np.float64)[:net_size]
        count_digits(len(points))
        if not ((points >= 0) & (points < 1)).all() or net_size not in (None, len(points)):
            raise ValueError("A net given as points needs net_size finite rows in [0, 1).")
        digits = points * 2.0**PRECISION
    if digits.ndim != 2:
        raise ValueError("Give one net of shape (M, d), without replications.")
    return digits.astype(np.int64)


def warn_of_unsplit(count: int, num_dims: int) -> None:
    if count:
        message = f"The nets leave {count} of {num_dims} columns unsplit, and so ignore them."
        warnings.warn(f"{message} Use larger or more nets, or from_data.", stacklevel=5)


def span(generators: np.ndarray) -> np.ndarray:
    """Row i is the XOR of the generators (m, d) that the bits of i select."""
    points = np.zeros_like(generators[:1])
    for generator in generators:
        points = np.concatenate([points, points ^ generator])
    return points


def to_box_order(digits: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Choose the most even box shape that works, and sort the net's points by their box.

    Returns the digits that each column gets, and the points as floats. Each box then holds one
    point, and ``u[i] ^ u[j] ^ u[0] == u[i ^ j]`` digit by digit.
    """
    size, d = digits.shape
    m = count_digits(size)
    generators = digits[1 << np.arange(m)] ^ digits[0]
    if not np.array_equal(span(generators) ^ digits[0], digits):
        raise ValueError(
            "The net given is not a digital net: its points lack the XOR structure "
            "u[i ^ j] = u[i] ^ u[j] ^ u[0]. Nested uniform scrambling (NUS), lattices and Halton "
            "points all lack it. Use qmcpy.DigitalNetB2 with randomize='LMS DS', 'DS' or False."
        )
    # rows[j][a] is digit a of column j as a linear function of the index, packed in an integer.
    bits = (generators[:, :, None] >> (PRECISION - 1 - np.arange(m))) & 1
    rows = (bits << np.arange(m)[:, None, None]).sum(0).tolist()
    shapes = (_shapes(rows, [0] * d, [], cap, set()) for cap in range(-(-m // d), m + 1))
    shape = next(itertools.chain.from_iterable(shapes), None)
    if shape is None:
        raise ValueError("The net has no box shape with one point in each box. Use Sobol' points.")
    warn_of_unsplit(shape.count(0), d)
    box = np.zeros(size, dtype=np.int64)
    for column, count in zip(digits.T, shape, strict=True):
        box = (box << count) | (column >> (PRECISION - count))
    return shape, digits[np.argsort(box)] * 2.0**-PRECISION


def _shapes(
    rows: list[list[int]], shape: list[int], basis: list[int], cap: int, seen: set[tuple[int, ...]]
) -> Iterator[list[int]]:
    """Deal digits to the poorest columns, depth first, while their rows stay independent."""
    if len(basis) == len(rows[0]):
        yield shape
    for j in np.argsort(shape, kind="stable"):
        grown = [*shape[:j], shape[j] + 1, *shape[j + 1 :]]
        if grown[j] > cap or tuple(grown) in seen or len(seen) > 5_000:
            continue
        seen.add(tuple(grown))
        row = rows[j][shape[j]]
        for pivot in basis:
            row = min(row, row ^ pivot)
        if row:
            yield from _shapes(rows, grown, [*basis, row], cap, seen)
