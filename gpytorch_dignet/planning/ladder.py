"""Coordinates get a ladder of randomly turned nets, from coarse to fine."""

from __future__ import annotations

import math

import numpy as np

from ..nets import placement
from ..nets.input_map import InputMap
from ..primitives.layout import Net
from . import proposals
from .pilot import COPY_POWER, Pilot, Planner, Survey

_NUM_NETS, _PILOT_ROWS, _MAX_DIGITS = 28, 24_000, 20
#: The finest rungs are dropped while they hold less than this share of the degrees of freedom.
_LEAST_FREEDOM = 0.02
#: The standard errors by which a weight must exceed zero; the rows that each point of a rung needs.
_EVIDENCE, _ROWS_PER_POINT = 4, 6


def aspect(survey: Survey, digits: int = 12) -> tuple[np.ndarray, list[np.ndarray]]:
    """The extra digits that each column merits, and any useful shapes far from a cube."""
    varying = survey.high > survey.low
    lengths, d = np.where(varying | ~varying.any(), 0.0, -64), np.count_nonzero(varying)
    if survey.targets is None or d < 2:
        return lengths, []
    input_map = proposals.coordinate_map(survey.low, survey.high)
    shapes = survey.search(input_map, varying, slice(None)).shapes(4, digits)
    excess = np.mean(shapes, axis=0) - np.mean(shapes, axis=0)[varying].mean()
    lengths += np.sign(excess) * np.maximum(np.abs(excess) - 0.5, 0)
    return lengths, [shape for shape in shapes if 2 * d * shape[varying].min() < shape.sum()]


def _variogram(
    planner: Planner, input_map: InputMap, rows: np.ndarray, boxes: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """The variance that appears at each rung's scale, and a noise level below the finest."""
    assert planner.targets is not None
    cube = proposals.features(input_map, planner.x[rows].double().numpy(force=True))
    within = proposals.box_variances(cube, planner.targets[rows].numpy(force=True), boxes)
    if np.isnan(within).all():
        return np.zeros(len(boxes)), 0.01
    least = np.nanmin([*within, 1]) + 1e-6
    within = np.maximum.accumulate(np.nan_to_num(within + 1e-6, nan=least))
    # Where the finest boxes vary nearly as much as the next, what they hold is noise.
    flatness = least / next(iter(within[within > least]), 1)
    noise = float(least * np.clip(flatness**2, 0.25, 1))
    return np.maximum(np.diff(within, append=1), 0.02 * (within - noise) + 1e-6), noise


def _multiply(copies: np.ndarray, freedom: np.ndarray, sizes: np.ndarray, room: int) -> np.ndarray:
    """Add copies where each has most to do, while the nets fit in ``room`` points."""
    copies = copies.copy()
    while copies.sum() < _NUM_NETS:
        need = freedom**COPY_POWER / np.maximum(copies, 1) * (copies @ sizes + sizes <= room)
        if not need.any():
            break
        copies[need.argmax()] += 1
    return copies


def plan_ladder(planner: Planner) -> Pilot:
    input_map, rng = proposals.coordinate_map(planner.low, planner.high), planner.rng
    varying = int(np.count_nonzero(planner.high > planner.low))
    n, d = len(planner.x), max(varying, 1)
    top = int(np.clip(round(math.log2(n)) + 1, 2 * d + 5, _MAX_DIGITS))
    rungs = np.arange(top, 2 * d - 1, -max(d, 2))
    lengths, shapes = aspect(planner, min(top, 12))

    def make(kind: int) -> Net:
        if kind >= len(rungs):
            return placement.table_net(rng, shapes[kind - len(rungs)])
        return placement.rung_net(rng, 2.0**lengths, rungs[kind], turn=rungs[kind] < top - 2 * d)

    def assemble(copies: np.ndarray, variances: np.ndarray, noise: float) -> Pilot:
        """Copies of one kind share a weight, and split its variance."""
        used, kinds = copies > 0, np.repeat(np.arange(len(copies)), copies)
        groups, weights = (used.cumsum() - 1)[kinds], variances[used] / copies[used]
        return Pilot(
            planner.kernel(input_map, [*map(make, kinds.tolist())], weights, groups), noise, True
        )

    variances, noise, rows = 2.0 ** (-rungs / d), 0.01, np.arange(0)
    variances /= variances.sum()
    if planner.targets is not None and varying:
        rows = proposals.training_rows(rng, input_map, planner.x, _PILOT_ROWS)
        boxes = [placement.deal_digits(lengths, total) for total in rungs.tolist()]
        measured, noise = _variogram(planner, input_map, rows, boxes)
        variances = measured + max(1 - noise - measured.sum(), 0.05) * variances
    copies = np.array([2] * len(rungs) + [1] * len(shapes))
    first = assemble(copies, np.r_[2 * variances, [0.05] * len(shapes)], noise)
    base = first.kernel.base_kernel
    base.weights, base.decay, base.smoothness, base.coupling = 1.5, 0.7, 0.1, 1.0
    if not len(rows):
        return first

    freedom = np.bincount(first.kernel.geometry.groups, planner.fit(first, rows, steps=10)[1])
    sizes = 2.0 ** np.r_[rungs, [shape.sum() for shape in shapes]]
    useful = freedom > _LEAST_FREEDOM * freedom.sum()
    if len(rows) < n:  # past what the pilot can tell from noise, more rows earn one more rung
        useful &= freedom > _EVIDENCE * np.sqrt(2 * np.minimum(sizes, len(rows)))
    useful[len(rungs) - 1] = True
    finest = int(useful.argmax())
    if finest and n > max(len(rows), _ROWS_PER_POINT * sizes[finest - 1]):
        finest -= 1
    useful[finest : len(rungs)] = True  # gaps in the data need the coarse rungs
    room = max(1 << 20, 2 * int(sizes[useful].max()) + (1 << 19))
    variances = first.kernel.net_weights.numpy(force=True) * copies
    final = assemble(
        _multiply(copies * useful, freedom * useful, sizes, room), variances, first.noise
    )
    final.kernel.base_kernel.load_state_dict(base.state_dict())
    return final
