"""Tables get three families of searched shapes, which held-out rows then weigh.

The families read the columns, whitened columns, and the directions in which the better of those
two changes most. The marginal likelihood cannot choose among them: it is flattered by shapes
that were searched on the same rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from ..nets import construction, placement
from ..nets.input_map import InputMap
from ..primitives.interpolation import gather, point_gradient
from . import proposals
from .pilot import COPY_POWER, HELD_OUT_ROWS, Pilot, Planner
from .search import digit_caps

_NUM_NETS, _FAMILY_NETS, _PILOT_ROWS = 40, 12, 12_000
#: A family with less weight than this in the held-out stack is dropped.
_LEAST_SHARE = 0.15
_MAX_WHITENED_COLUMNS, _GRADIENT_DIRECTIONS = 64, 8


@dataclass
class _Family:
    pilot: Pilot
    shapes: np.ndarray  # (nets, features)
    freedom: np.ndarray  # (nets,)
    tables: Tensor  # of the posterior mean


def _widen(array: np.ndarray, width: int) -> np.ndarray:
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, width - array.shape[-1])])


def _even_pilot(
    planner: Planner, input_map: InputMap, shapes: list[np.ndarray], noise: float
) -> Pilot:
    nets = [placement.table_net(planner.rng, shape) for shape in shapes]
    return Pilot(planner.kernel(input_map, nets, np.full(len(nets), 1 / len(nets))), noise)


def _family(
    planner: Planner, input_map: InputMap, allowed: np.ndarray, held: int, digits: int
) -> _Family:
    search = planner.search(input_map, allowed, slice(held, None))
    shapes = [shape for shape in search.shapes(_FAMILY_NETS, digits) if shape.any()]
    shapes = shapes or [(allowed.cumsum() == 1) * allowed * 1]
    pilot = _even_pilot(planner, input_map, shapes, float(search.residual.var()) / 2)
    pilot.kernel.base_kernel.weights = torch.tensor(np.where(search.relevant, 1.0, 0.05))
    rows = planner.rows[held:][:_PILOT_ROWS]
    objective, freedom = planner.fit(pilot, rows, steps=5 if len(rows) > 4000 else 10)
    return _Family(
        pilot, np.array(shapes), freedom + 1e-9, objective.mean_tables(pilot.kernel.spectrum())
    )


def _predictions(planner: Planner, families: list[_Family], rows: np.ndarray) -> np.ndarray:
    def predict(family: _Family) -> Tensor:
        geometry = family.pilot.kernel.geometry
        values = gather(geometry.layout, geometry.input_map(planner.x[rows]), family.tables)
        return (values * planner.trust[rows]).flatten()

    return torch.stack([*map(predict, families)], dim=1).numpy(force=True)


@torch.enable_grad()
def _directions(planner: Planner, family: _Family) -> np.ndarray:
    geometry = family.pilot.kernel.geometry
    x = family.tables.new_tensor(planner.sample[:2000]).requires_grad_()
    points, warped = geometry.input_map(x), geometry.input_map.warp(x.T)
    mix = x.new_tensor(planner.rng.choice([-1, 1], (len(x), family.tables.shape[1])))
    (by_x,) = torch.autograd.grad(
        points, x, point_gradient(geometry.layout, points, family.tables, mix)
    )
    (slopes,), columns = torch.autograd.grad(warped.sum(), x), warped.numpy(force=True)
    gradients = (by_x / slopes).T.numpy(force=True) * (digit_caps(columns) > 1)[:, None]
    return proposals.gradient_directions(columns, gradients, _GRADIENT_DIRECTIONS)


def _merge(
    planner: Planner, input_map: InputMap, families: list[_Family], shares: np.ndarray
) -> Pilot:
    """Sample the final nets from the families, and start from the pilots' hyperparameters."""
    width, pairs = input_map.num_features, list(zip(shares / shares.sum(), families, strict=True))
    shapes = np.vstack([_widen(family.shapes, width) for family in families])
    chances = np.concatenate(
        [s * f.freedom**COPY_POWER / sum(f.freedom**COPY_POWER) for s, f in pairs]
    )
    parents = np.searchsorted(chances.cumsum(), (np.arange(_NUM_NETS) + 0.5) / _NUM_NETS)
    weights = np.concatenate([s * f.pilot.kernel.net_weights.numpy(force=True) for s, f in pairs])
    weights = weights[parents] / np.bincount(parents)[parents]
    input_map, kept = proposals.trimmed(input_map, weights @ shapes[parents])
    nets = [placement.table_net(planner.rng, shape[kept]) for shape in shapes[parents]]
    kernel = planner.kernel(input_map, nets, weights)
    votes = np.stack([s * _widen(family.shapes, width).any(0) + 1e-9 for s, family in pairs])
    for name, parameter in kernel.base_kernel.named_parameters():
        values = [getattr(f.pilot.kernel.base_kernel, name).numpy(force=True) for f in families]
        mean = np.average(np.vstack([_widen(v, width) for v in values]), axis=0, weights=votes)
        parameter.data.copy_(torch.from_numpy(mean[kept]))
    return Pilot(kernel, min(family.pilot.noise for share, family in pairs if share))


def plan_table(planner: Planner) -> Pilot:
    sample, (n, d) = planner.sample, planner.x.shape
    input_map = proposals.table_map(sample, planner.low, planner.high)
    columns = proposals.features(input_map, sample)
    digits = min(round(math.log2(planner.num_rows) / 2 + 6.9), 16)
    if planner.targets is None:
        caps = np.maximum(digit_caps(columns), planner.high > planner.low)
        shapes = construction.random_shapes(planner.rng, caps, digits, max(_NUM_NETS, d // 2))
        pilot = _even_pilot(planner, input_map, shapes, 0.1)
        pilot.kernel.base_kernel.weights = 1.0
        return pilot

    digits -= planner.targets.shape[1] > 2  # each output keeps its own draws
    held = min(n // 4, HELD_OUT_ROWS) if n >= 200 and planner.linear and d > 1 else 0
    families = [_family(planner, input_map, np.ones(d, bool), held, digits)]
    if not held:
        return _merge(planner, input_map, families, np.ones(1))
    rows = planner.rows[:held]
    truth = (planner.targets[rows] * planner.trust[rows]).flatten().double().numpy(force=True)
    if d <= _MAX_WHITENED_COLUMNS:
        whitening = proposals.whitening_directions(columns)
        input_map = proposals.with_directions(input_map, sample, whitening)
        allowed = np.arange(input_map.num_features) >= d
        families.append(_family(planner, input_map, allowed, held, digits))
    best = families[np.square(_predictions(planner, families, rows).T - truth).sum(1).argmin()]
    if len(directions := _directions(planner, best)):
        used = _widen(best.shapes, input_map.num_features).any(0)
        allowed = np.r_[used, [True] * len(directions)]
        input_map = proposals.with_directions(input_map, sample, directions)
        families.append(_family(planner, input_map, allowed, held, digits))
    shares = scipy.optimize.nnls(_predictions(planner, families, rows), truth)[0]
    shares[0] += 1e-9
    return _merge(planner, input_map, families, shares * (shares >= _LEAST_SHARE * shares.sum()))
