"""Recognising rows that are a digital net, in any order and rounded to their float type."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..nets.boxes import span
from ..nets.walsh import PRECISION, to_digits

MIN_ROWS = 16
#: How far a row may lie from its net point: a few roundings of a float32 in the unit cube.
_TOLERANCE = 2.0**-19
_VOTERS = 31


@dataclass(frozen=True, eq=False)
class Design:
    """Row ``order[i]`` is net point i, whose digits are ``digits[:, i]``."""

    order: Tensor  # (n,)
    digits: Tensor  # (d, n)


def find_design(unit: Tensor) -> Design | None:
    """Return the net that rows (n, d) of the unit cube form, if they do.

    A net's first column has one point in each interval of length 1 / n, so sorting by it lists
    the points in an order that XOR respects. Rounding can change the digits of any one pair of
    rows, so each digit of each generator is put to a vote.
    """
    n = len(unit)
    if n < MIN_ROWS or n & (n - 1) or unit.min() < -_TOLERANCE or unit.max() > 1 + _TOLERANCE:
        return None
    points = unit.double().numpy(force=True)
    order = np.argsort(points[:, 0])
    if np.abs(points[order, 0] - (np.arange(n) + 0.5) / n).max() > 0.5 / n + _TOLERANCE:
        return None
    voters, places = np.random.default_rng(0).integers(n, size=_VOTERS), np.arange(PRECISION)

    def digits(index: np.ndarray) -> np.ndarray:
        return to_digits(torch.from_numpy(points[order[index]]).clamp(0, 1)).numpy()

    def vote(candidates: np.ndarray) -> np.ndarray:
        return ((((candidates[..., None] >> places) & 1).mean(0) > 0.5) << places).sum(-1)

    steps = 1 << np.arange(n.bit_length() - 1)
    offsets = span(vote(digits(voters[:, None] ^ steps) ^ digits(voters[:, None])))
    net = np.ascontiguousarray((offsets ^ vote(digits(voters) ^ offsets[voters])).T)
    for column, found in zip(points.T, net, strict=True):
        if np.abs(found * 2.0**-PRECISION - column[order]).max() > _TOLERANCE:
            return None
    return Design(*(torch.from_numpy(array).to(unit.device) for array in (order, net)))


def to_unit_cube(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map to the cube, with a nudge that keeps rounding from moving a point out of its box."""
    slack = 4 * torch.finfo(torch.float64).eps * torch.maximum(low.abs(), high.abs()) / (high - low)
    unit = (x.double() - low) / (high - low) + torch.where((low == 0) & (high == 1), 0, slack)
    return torch.where((unit - unit.clamp(0, 1)).abs() < _TOLERANCE, unit.clamp(0, 1), unit)
