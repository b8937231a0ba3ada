"""Geometries that need no data: one given net, or several nets over given bounds."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from .. import limits
from ..primitives.layout import Net
from . import boxes, placement
from .geometry import Geometry
from .input_map import InputMap, Warp

#: Up to this many columns, one net can resolve them all, and a ladder of nets is used.
MAX_COORDINATES = 3
#: The most columns in one net. Each costs a corner of the simplex.
MAX_AXES = 9
MAX_NETS = 4096
_DEFAULT_SIZE = 1 << 12


def is_linear(interpolation: str) -> bool:
    if interpolation not in ("linear", "nearest"):
        raise ValueError(f"interpolation must be 'linear' or 'nearest', not {interpolation!r}.")
    return interpolation == "linear"


def check_width(num_dims: int) -> None:
    if not 1 <= num_dims <= limits.MAX_COLUMNS:
        raise ValueError(f"The kernel takes 1 to {limits.MAX_COLUMNS} columns, not {num_dims}.")


def as_bounds(bounds: Any, num_dims: int | None) -> np.ndarray:
    """Return the lows and highs, (2, d)."""
    if bounds is None and num_dims is None:
        raise ValueError("Give num_dims or bounds, or build the kernel with from_data.")
    pairs = [(0, 1)] * (num_dims or 0) if bounds is None else bounds
    array = np.atleast_2d(torch.as_tensor(pairs, dtype=torch.float64).numpy(force=True))
    if array.shape != (num_dims or len(array), 2):
        raise ValueError(
            f"bounds needs one (low, high) for each column, but has shape {array.shape}."
        )
    if not (np.isfinite(array).all() and (array[:, 0] < array[:, 1]).all()):
        raise ValueError(f"bounds must be finite pairs with low < high, not {array.tolist()}.")
    check_width(len(array))
    return array.T


def from_net(
    net: Any, net_size: int | None, bounds: Any, num_dims: int | None, linear: bool
) -> Geometry:
    shape, points = boxes.to_box_order(boxes.net_digits(net, net_size))
    if num_dims not in (None, len(shape)):
        raise ValueError(f"The net has {len(shape)} dimensions, but the kernel has {num_dims}.")
    digits = np.array(shape)
    if linear:  # interpolation needs regular places, so the digits past the box are dropped
        points = np.floor(points * 2.0**digits) / 2.0**digits
    input_map = InputMap.from_warp(Warp.linear(*as_bounds(bounds, len(shape))))
    columns = np.flatnonzero(digits)
    nets = [Net(columns.tolist(), digits[columns].tolist())]
    return Geometry.from_nets(input_map, nets, linear, net_points=points)


def random_shapes(
    rng: np.random.Generator, caps: np.ndarray, digits: int, count: int
) -> list[np.ndarray]:
    """Deal digits at random, to at most ``caps``; columns take turns to appear in the nets."""
    shapes, uses = [], np.where(caps > 0, 0.0, np.inf)
    for _ in range(count):
        axes = min(int(np.count_nonzero(caps)), int(rng.integers(2, MAX_AXES + 1)), digits)
        columns = np.argsort(uses + rng.random(len(uses)))[:axes]
        uses[columns] += 1
        shape = np.zeros(len(caps), dtype=np.int64)
        shape[columns] = 1 + placement.deal_digits(rng.uniform(0, 2, axes), digits - axes)
        shapes.append(np.minimum(shape, caps))
    return shapes


def from_bounds(
    bounds: Any,
    num_dims: int | None,
    net_size: int | None,
    num_nets: int | None,
    linear: bool,
    seed: int,
) -> Geometry:
    low, high = as_bounds(bounds, num_dims)
    d, rng = len(low), np.random.default_rng(seed)
    digits = boxes.count_digits(_DEFAULT_SIZE if net_size is None else net_size)
    default = 16 if d <= MAX_COORDINATES else max(32, d // 2)
    count = default if num_nets is None else operator.index(num_nets)
    if not 1 <= count <= MAX_NETS:
        raise ValueError(f"num_nets must be between 1 and {MAX_NETS}, not {count}.")
    limits.require_memory(
        256 * count << digits, f"{count} nets of this size", "Use fewer or smaller nets."
    )
    input_map = InputMap.from_warp(Warp.linear(low, high))
    if d > MAX_COORDINATES:
        shapes = random_shapes(rng, np.full(d, 8), digits, count)
        nets = [placement.table_net(rng, shape) for shape in shapes]
        groups = np.arange(count)
    else:
        totals = np.linspace(digits, min(2 * d, digits), count).round().astype(int)
        nets = [placement.rung_net(rng, np.ones(d), total, total < digits - 2) for total in totals]
        groups = np.unique(totals, return_inverse=True)[1]
    boxes.warn_of_unsplit(d - len({column for net in nets for column in net.columns}), d)
    return Geometry.from_nets(input_map, nets, linear, groups)
