"""What planning a ladder and planning a table share: a sample of the rows, and pilot fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..nets import construction
from ..nets.geometry import Geometry
from ..nets.input_map import InputMap
from ..primitives.layout import Net
from ..solver.training import Regression, optimise
from . import proposals
from .search import ShapeSearch, digit_caps

_SEARCH_ROWS, HELD_OUT_ROWS = 32_000, 4_000
#: Copies of a net go in proportion to this power of its degrees of freedom.
COPY_POWER = 0.7


@dataclass
class Pilot:
    """A kernel for standardised targets, with the noise level that goes with it."""

    kernel: Kernel
    noise: float
    is_ladder: bool = False


def trainable(kernel: Kernel) -> list[tuple[Tensor, float]]:
    """The parameters with their step sizes. Exponents act on many digits, so they move slowly."""
    return [(p, 1.0 if "weights" in name else 0.5) for name, p in kernel.named_parameters()]


def standardised(targets: Tensor) -> tuple[Tensor | None, float]:
    """Standardise the columns of (n, T) that vary, if any, and return their mean variance too."""
    variance = targets.var(0, correction=0) if len(targets) else targets.new_zeros(1)
    if not variance.any():
        return None, 1.0
    targets, variance = targets[:, variance > 0], variance[variance > 0]
    return ((targets - targets.mean(0)) / variance.sqrt()).float(), float(variance.mean())


class Survey:
    """Rows ``x`` (n, d) with standardised ``targets`` (n, T) or none.

    A typical row has a ``precision`` of one.

    Attributes:
        rows, sample: a random subset, as indices and as float64 values.
        low, high: the range that the nets must cover.
        trust: a factor of at most one on each row's targets, (n, 1).
    """

    def __init__(
        self, x: Tensor, targets: Tensor | None, precision: Tensor | None, bounds: Any, seed: int
    ) -> None:
        construction.check_width(x.shape[1])
        self.x, self.targets = x, targets
        self._precision = (x.new_ones(len(x)) if precision is None else precision).float()
        self.trust = self._precision.clamp_max(1).unsqueeze(1)
        self.rng = np.random.default_rng(seed)
        count = min(len(x), _SEARCH_ROWS + HELD_OUT_ROWS)
        self.rows = self.rng.choice(len(x), count, replace=False)
        self.sample = x[self.rows].double().numpy(force=True)
        self.low, self.high = (end.double().numpy(force=True) for end in x.aminmax(dim=0))
        if bounds is not None:
            low, high = construction.as_bounds(bounds, x.shape[1])
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)

    def wants_ladder(self, layout: str) -> bool:
        if layout not in ("auto", "coordinates", "table"):
            raise ValueError(f"layout must be 'auto', 'coordinates' or 'table', not {layout!r}.")
        varying = np.count_nonzero(self.high > self.low)
        if layout == "coordinates" and varying > construction.MAX_COORDINATES:
            raise ValueError(
                f"Coordinates have at most 3 columns, not {varying}. Use layout='table'."
            )
        if layout == "auto" and varying:
            return proposals.looks_like_coordinates(self.sample, self.low, self.high)
        return layout == "coordinates" or not varying

    def search(self, input_map: InputMap, allowed: np.ndarray, part: slice) -> ShapeSearch:
        """Search the ``allowed`` features on a part of the sample."""
        assert self.targets is not None
        features, rows = proposals.features(input_map, self.sample[part]), self.rows[part]
        targets = (self.targets[rows] * self.trust[rows]).numpy(force=True)
        return ShapeSearch(self.rng, features, targets, digit_caps(features) * allowed)


class Planner(Survey):
    """A survey that can ``build`` kernels, for ``num_rows`` rows of which it may see a sample."""

    def __init__(
        self, build: Callable[[Geometry], Kernel], linear: bool, num_rows: int, *survey: Any
    ) -> None:
        super().__init__(*survey)
        self._build, self.linear, self.num_rows = build, linear, num_rows

    def kernel(
        self,
        input_map: InputMap,
        nets: list[Net],
        weights: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> Kernel:
        kernel = self._build(Geometry.from_nets(input_map, nets, self.linear, groups))
        kernel.net_weights = torch.as_tensor(weights)
        return kernel

    def fit(self, pilot: Pilot, rows: np.ndarray, steps: int) -> tuple[Regression, np.ndarray]:
        """Train the pilot in place. Returns the objective and each net's degrees of freedom."""
        assert self.targets is not None
        kernel, geometry = pilot.kernel, pilot.kernel.geometry
        points, seed = geometry.input_map(self.x[rows]), int(self.rng.integers(1 << 31))
        objective = Regression(
            geometry.layout, points, self.targets[rows], pilot.noise, seed, self._precision[rows]
        )
        optimise(objective, kernel.spectrum, trainable(kernel), rate=0.7, most=steps)
        pilot.noise = objective.level.item()
        freedom = objective.degrees_of_freedom(kernel.spectrum().detach())
        return objective, freedom[:-1].numpy(force=True)
