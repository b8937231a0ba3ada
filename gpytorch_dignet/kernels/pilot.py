"""How ``from_data`` lays out its nets: small pilot GPs try candidates, and the useful ones multiply.

Coordinates get a ladder of nets from coarse to fine. Tables get three families of searched
shapes: on the columns, on whitened columns, and with the directions in which the better of those
changes most. Held-out rows weigh the families, since searched shapes flatter the likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from ..nets import construction, placement, proposals
from ..nets.geometry import Geometry
from ..nets.input_map import InputMap
from ..nets.search import ShapeSearch, digit_caps
from ..primitives.interpolation import gather, point_gradient
from ..primitives.layout import Net
from ..solver.covariance import NetCovariance
from ..solver.system import IterativeSystem
from ..solver.training import Regression, optimise

if TYPE_CHECKING:
    from .interpolation_kernel import DigitalNetInterpolationKernel as Kernel

TABLE_NETS, LADDER_NETS, _FAMILY_NETS = 40, 28, 12
_SEARCH_ROWS, _PILOT_ROWS, _HELD_OUT_ROWS, _LADDER_ROWS = 32_000, 12_000, 4_000, 24_000
#: A family with less weight than this in the held-out stack is dropped.
_LEAST_SHARE = 0.15
#: Copies of a net go in proportion to this power of its degrees of freedom.
_COPY_POWER = 0.7
_PILOT_TOLERANCE = 0.5
_MAX_WHITENED_COLUMNS = 64
_GRADIENT_DIRECTIONS = 8
_MAX_LADDER_DIGITS = 20


@dataclass
class Pilot:
    """A kernel for standardised targets, with the noise level that goes with it."""

    kernel: Kernel
    noise: float
    is_ladder: bool = False


@dataclass
class _Family:
    pilot: Pilot
    shapes: np.ndarray  # (nets, features)
    freedom: np.ndarray  # (nets,)
    tables: Tensor  # of the posterior mean


def trainable(kernel: Kernel) -> list[tuple[Tensor, float]]:
    """The parameters with their step sizes. Exponents move slowly, since they act on many digits."""
    return [(p, 1.0 if "weights" in name else 0.5) for name, p in kernel.named_parameters()]


class Planner:
    """Builds a kernel for rows ``x`` (n, d) and standardised ``targets`` (n, T), or no targets."""

    def __init__(
        self,
        build: Callable[[Geometry], Kernel],
        x: Tensor,
        targets: Tensor | None,
        bounds: Any,
        linear: bool,
        seed: int,
        precision: Tensor | None = None,
    ) -> None:
        construction.check_width(x.shape[1])
        self._build, self._x, self._targets, self._linear = build, x, targets, linear
        self._rng = np.random.default_rng(seed)
        precision = torch.ones(len(x), device=x.device) if precision is None else precision.float()
        self._precision, self._trust = (
            precision,
            (precision / precision.median()).clamp_max(1)[:, None],
        )
        self._rows = self._rng.choice(
            len(x), min(len(x), _SEARCH_ROWS + _HELD_OUT_ROWS), replace=False
        )
        self._sample = x[self._rows].double().numpy(force=True)
        self._low, self._high = (end.double().numpy(force=True) for end in x.aminmax(dim=0))
        if bounds is not None:
            low, high = construction.as_bounds(bounds, x.shape[1])
            self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)

    def plan(self, layout: str) -> Pilot:
        if layout not in ("auto", "coordinates", "table"):
            raise ValueError(f"layout must be 'auto', 'coordinates' or 'table', not {layout!r}.")
        varying = np.count_nonzero(self._high > self._low)
        if layout == "coordinates" and varying > construction.MAX_COORDINATES:
            raise ValueError(
                f"Coordinates have at most 3 columns, not {varying}. Use layout='table'."
            )
        if layout == "auto" and proposals.looks_like_coordinates(
            self._sample, self._low, self._high
        ):
            layout = "coordinates"
        return self._ladder() if layout == "coordinates" or not varying else self._table()

    def _kernel(self, input_map: InputMap, nets: list[Net], groups: Any, weights: Any) -> Kernel:
        kernel = self._build(Geometry.from_nets(input_map, nets, self._linear, groups))
        kernel.net_weights = torch.as_tensor(weights)
        return kernel

    def _fit(self, pilot: Pilot, rows: np.ndarray, steps: int) -> tuple[Regression, Tensor]:
        assert self._targets is not None
        kernel, geometry = pilot.kernel, pilot.kernel.geometry
        points, seed = geometry.input_map(self._x[rows]), int(self._rng.integers(1 << 31))
        objective = Regression(
            geometry.layout, points, self._targets[rows], pilot.noise, seed, self._precision[rows]
        )
        optimise(objective, kernel.spectrum, trainable(kernel), rate=0.7, most=steps)
        pilot.noise = objective.level.item()
        return objective, points

    def _search(self, input_map: InputMap, allowed: Any, rows: slice) -> ShapeSearch:
        assert self._targets is not None
        features = proposals.features(input_map, self._sample[rows])
        chosen = self._rows[rows]
        targets = (self._targets[chosen] * self._trust[chosen]).numpy(force=True)
        return ShapeSearch(self._rng, features, targets, digit_caps(features) * allowed)

    # Coordinates

    def _ladder(self) -> Pilot:
        input_map, rng = proposals.coordinate_map(self._low, self._high), self._rng
        varying = self._high > self._low
        d = max(np.count_nonzero(varying), 1)
        top = int(np.clip(round(math.log2(len(self._x))) + 1, 2 * d + 5, _MAX_LADDER_DIGITS))
        totals = np.arange(top, 2 * d - 1, -max(d, 2))
        lengths = np.where(varying | ~varying.any(), 0.0, -64)
        shapes: list[np.ndarray] = []
        if self._targets is not None and d > 1:  # boxes need not be square, nor span every column
            shapes = self._search(input_map, varying, slice(None)).shapes(4, min(top, 12))
            excess = np.mean(shapes, axis=0) - np.mean(shapes, axis=0)[varying].mean()
            lengths += np.sign(excess) * np.maximum(np.abs(excess) - 0.5, 0)
            shapes = [shape for shape in shapes if 2 * d * shape[varying].min() < shape.sum()]

        def make(kind: int) -> Net:
            if kind >= len(totals):
                return placement.table_net(rng, shapes[kind - len(totals)])
            return placement.rung_net(rng, 2.0**lengths, totals[kind], totals[kind] < top - 2 * d)

        # The coarsest rungs hold too few coefficients to learn a weight each.
        groups = np.minimum(np.arange(len(totals)), max(np.count_nonzero(totals > 9), 2))
        groups = np.r_[groups, groups[-1] + 1 + np.arange(len(shapes))]
        sizes = np.r_[totals, [shape.sum() for shape in shapes]]
        weights, noise = 2.0 ** (-np.maximum(totals, 3 * d) / d), 0.01
        if self._targets is not None:  # a rung starts with the variance that appears at its scale
            rows = proposals.training_rows(rng, input_map, self._x, _LADDER_ROWS)
            cube = proposals.features(input_map, self._x[rows].double().numpy(force=True))
            boxes = [placement.deal_digits(lengths, total) for total in totals]
            within = proposals.box_variances(cube, self._targets[rows].numpy(force=True), boxes)
            noise = np.nanmin([*within, 1]) + 1e-6
            within = np.maximum.accumulate(np.nan_to_num(within, nan=noise))
            weights = np.maximum(np.diff(within, append=1), 0.02 * within + 1e-6)
            noise /= 4
        weights = np.r_[2 * weights, [0.05] * len(shapes)]
        weights = np.bincount(groups, weights) / np.bincount(groups)

        def assemble(copies: np.ndarray, weights: np.ndarray) -> Kernel:
            kinds = np.repeat(np.arange(len(copies)), copies)
            used, members, counts = np.unique(
                groups[kinds], return_inverse=True, return_counts=True
            )
            each = (weights * np.bincount(groups))[used] / counts
            return self._kernel(input_map, [make(kind) for kind in kinds], members, each)

        copies = np.where(np.arange(len(sizes)) < len(totals), 2, 1)
        pilot = Pilot(assemble(copies, weights), float(noise), is_ladder=True)
        base = pilot.kernel.base_kernel
        base.weights, base.decay, base.smoothness, base.coupling = 1.5, 0.7, 0.1, 1.0
        if self._targets is None or not varying.any():
            return pilot
        objective, _ = self._fit(pilot, rows, 10)
        freedom = objective.degrees_of_freedom(pilot.kernel.spectrum().detach())[:-1].numpy(
            force=True
        )
        freedom = np.bincount(np.repeat(np.arange(len(copies)), copies), freedom)
        fitted = pilot.kernel.net_weights.numpy(force=True) * np.bincount(groups, copies)
        useful = freedom > 0.02 * freedom.sum()
        useful[
            np.argmax(useful[: len(totals)])
            if useful[: len(totals)].any()
            else len(totals) - 1 : len(totals)
        ] = True
        copies = _multiply(
            copies * useful, freedom * useful, 2.0**sizes, max(1 << 20, 1 << top + 1)
        )
        kernel = assemble(copies, fitted / np.bincount(groups))
        kernel.base_kernel.load_state_dict(base.state_dict())
        return Pilot(kernel, pilot.noise, is_ladder=True)

    # Tables

    def _family(self, input_map: InputMap, allowed: np.ndarray, held: int, digits: int) -> _Family:
        assert self._targets is not None
        search = self._search(input_map, allowed, slice(held, None))
        shapes = [shape for shape in search.shapes(_FAMILY_NETS, digits) if shape.any()]
        shapes = shapes or [(allowed.cumsum() == 1) * allowed]
        nets = [placement.table_net(self._rng, shape) for shape in shapes]
        kernel = self._kernel(input_map, nets, None, np.full(len(nets), 1 / len(nets)))
        kernel.base_kernel.weights = torch.tensor(np.where(search.relevant, 1.0, 0.05))
        pilot, rows = (
            Pilot(kernel, float(search.residual.var()) / 2),
            self._rows[held:][:_PILOT_ROWS],
        )
        objective, points = self._fit(pilot, rows, 5 if len(rows) > 4000 else 10)
        with torch.no_grad():
            covariance = NetCovariance(kernel.geometry.layout, points, kernel.spectrum())
            system = IterativeSystem(covariance, objective.noise)
            solution = system.solve(self._targets[rows], _PILOT_TOLERANCE, objective.solution)
            freedom = objective.degrees_of_freedom(covariance.spectrum)[:-1].numpy(force=True)
            return _Family(pilot, np.array(shapes), freedom + 1e-9, covariance.lift(solution))

    def _predict(self, family: _Family, rows: np.ndarray) -> np.ndarray:
        geometry = family.pilot.kernel.geometry
        points = geometry.input_map(self._x[rows])
        return (
            (gather(geometry.layout, points, family.tables) * self._trust[rows])
            .numpy(force=True)
            .ravel()
        )

    def _directions(self, family: _Family) -> np.ndarray:
        geometry, sample = family.pilot.kernel.geometry, self._sample[:2000]
        with torch.enable_grad():
            x = torch.tensor(sample, device=self._x.device, requires_grad=True)
            points = geometry.input_map(x)
            mix = family.tables.new_tensor(self._rng.normal(size=(len(x), family.tables.shape[1])))
            by_points = point_gradient(geometry.layout, points, family.tables, mix.sign())
            warped = geometry.input_map.warp(x.T)
            by_x, slopes = (
                torch.autograd.grad(points, x, by_points)[0],
                torch.autograd.grad(warped.sum(), x)[0],
            )
        columns = warped.numpy(force=True)
        gradients = (by_x / slopes).T.numpy(force=True) * (digit_caps(columns) > 1)[:, None]
        return proposals.gradient_directions(columns, gradients, _GRADIENT_DIRECTIONS)

    def _table(self) -> Pilot:
        input_map, sample = proposals.table_map(self._sample, self._low, self._high), self._sample
        d, n = input_map.num_dims, len(self._x)
        digits = min(round(math.log2(n) / 2 + 6.9), 16)
        columns = proposals.features(input_map, sample)
        if self._targets is None:
            shapes = construction.random_shapes(
                self._rng, digit_caps(columns), digits, max(TABLE_NETS, d // 2)
            )
            nets = [placement.table_net(self._rng, shape) for shape in shapes if shape.any()]
            kernel = self._kernel(input_map, nets, None, np.full(len(nets), 1 / len(nets)))
            kernel.base_kernel.weights = 1.0
            return Pilot(kernel, 0.1)

        held = min(n // 4, _HELD_OUT_ROWS) if n >= 200 and self._linear and d > 1 else 0
        families, shares = [self._family(input_map, np.ones(d, bool), held, digits)], np.ones(1)
        if held:
            rows = self._rows[:held]
            truth = (self._targets[rows] * self._trust[rows]).double().numpy(force=True).ravel()
            if d <= _MAX_WHITENED_COLUMNS:
                input_map = proposals.with_directions(
                    input_map, sample, proposals.whitening_directions(columns)
                )
                families.append(
                    self._family(input_map, np.arange(input_map.num_features) >= d, held, digits)
                )
            errors = [np.square(self._predict(family, rows) - truth).sum() for family in families]
            best, known = families[np.argmin(errors)], input_map.num_features
            if len(directions := self._directions(best)):
                input_map = proposals.with_directions(input_map, sample, directions)
                allowed = np.r_[_widen(best.shapes.any(0), known), [True] * len(directions)]
                families.append(self._family(input_map, allowed, held, digits))
            predictions = np.stack([self._predict(family, rows) for family in families], axis=1)
            shares = scipy.optimize.nnls(predictions, truth)[0]
            shares[0] += 1e-9
            shares[shares < _LEAST_SHARE * shares.sum()] = 0
        return self._merge(input_map, families, shares / shares.sum())

    def _merge(self, input_map: InputMap, families: list[_Family], shares: np.ndarray) -> Pilot:
        """Sample the final nets from the families, and start from the pilots' hyperparameters."""
        width, pairs = input_map.num_features, list(zip(shares, families, strict=True))
        shapes = np.vstack([_widen(family.shapes, width) for family in families])
        merits = [family.freedom**_COPY_POWER for family in families]
        chances = np.concatenate(
            [s * merit / merit.sum() for s, merit in zip(shares, merits, strict=True)]
        )
        parents = np.searchsorted(chances.cumsum(), (np.arange(TABLE_NETS) + 0.5) / TABLE_NETS)
        weights = np.concatenate(
            [s * f.pilot.kernel.net_weights.numpy(force=True) for s, f in pairs]
        )
        weights = weights[parents] / np.bincount(parents)[parents]
        input_map, kept = proposals.trimmed(input_map, weights @ shapes[parents])
        nets = [placement.table_net(self._rng, shape[kept]) for shape in shapes[parents]]
        kernel = self._kernel(input_map, nets, None, weights)
        votes = np.stack([s * _widen(family.shapes.any(0), width) + 1e-9 for s, family in pairs])
        for name, parameter in kernel.base_kernel.named_parameters():
            values = [getattr(f.pilot.kernel.base_kernel, name).numpy(force=True) for f in families]
            mean = np.average(np.vstack([_widen(v, width) for v in values]), axis=0, weights=votes)
            parameter.data.copy_(torch.from_numpy(mean[kept]))
        return Pilot(kernel, min(family.pilot.noise for share, family in pairs if share))


def _widen(array: np.ndarray, width: int) -> np.ndarray:
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, width - array.shape[-1])])


def _multiply(copies: np.ndarray, freedom: np.ndarray, sizes: np.ndarray, room: int) -> np.ndarray:
    """Add copies where each has most to do, up to ``LADDER_NETS`` nets and ``room`` points."""
    copies = copies.copy()
    while copies.sum() < LADDER_NETS:
        need = freedom**_COPY_POWER / np.maximum(copies, 1) * (copies @ sizes + sizes <= room)
        if not need.any():
            break
        copies[need.argmax()] += 1
    return copies
