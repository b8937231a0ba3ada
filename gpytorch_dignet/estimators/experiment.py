from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_array

from ..data.columns import to_numpy
from ..designs.recognition import MIN_ROWS
from ..nets import boxes
from ..nets.construction import as_bounds
from ..nets.walsh import PRECISION
from .regressor import DigitalNetGPRegressor


class Forecast(NamedTuple):
    """The standard deviation of the average, and the root mean square error of predictions."""

    average_std: Any
    prediction_rmse: Any


class DigitalNetExperiment:
    """Proposes a scrambled Sobol' design, and extends it by doubling.

    Args:
        bounds: ``(low, high)`` for each input.
        seed: for the scrambling.

    Attributes:
        x: the inputs of the runs so far.
        y: their values.
        regressor: fitted to them by exact inference.

    >>> experiment = DigitalNetExperiment([(0, 1), (0, 2)])
    >>> x = experiment.ask(256)
    >>> mean, std = experiment.tell(x[:, 0] * x[:, 1]).average()
    >>> round(mean, 2), len(experiment.ask())
    (0.5, 256)
    """

    def __init__(self, bounds: Any, seed: int = 0) -> None:
        import qmcpy  # slow to import

        self._low, self._high = as_bounds(bounds, None)
        self._net = qmcpy.DigitalNetB2(len(self._low), seed=seed)
        self.regressor = DigitalNetGPRegressor(np.c_[self._low, self._high])
        self.x, self.y = np.empty((0, len(self._low))), np.empty(0)
        self._asked: np.ndarray | None = None

    def _digits(self, total: int) -> np.ndarray:
        if operator.index(total) < max(MIN_ROWS, len(self.x)) or total & (total - 1):
            least = max(MIN_ROWS, len(self.x))
            raise ValueError(
                f"A design's size must be a power of two of at least {least}, not {total}."
            )
        return boxes.net_digits(self._net, total)

    def ask(self, total: int | None = None) -> np.ndarray:
        """Return the points that bring the design to ``total`` runs: by default, twice as many."""
        digits = self._digits(max(2 * len(self.x), 4 * MIN_ROWS) if total is None else total)
        self._asked = self._low + (self._high - self._low) * (
            digits[len(self.x) :] * 2.0**-PRECISION
        )
        return self._asked.copy()

    def tell(self, y: Any) -> DigitalNetGPRegressor:
        """Record the values at the points last asked for, in their order, and refit."""
        if self._asked is None:
            raise ValueError("Call ask first, and tell the values at the points that it returns.")
        values = check_array(to_numpy(y), ensure_2d=False, dtype=np.float64, input_name="y")
        if len(values) != len(self._asked):
            raise ValueError(
                f"{len(self._asked)} points were asked for, but y has {len(values)} values."
            )
        x = np.r_[self.x, self._asked]
        values = np.r_[self.y, values] if len(self.y) else values.copy()
        self.regressor.fit(x, values)
        self.x, self.y, self._asked = x, values, None
        return self.regressor

    def forecast(self, total: int) -> Forecast:
        """The errors to expect from ``total`` runs, if the fitted hyperparameters hold."""
        if not len(self.x):
            raise ValueError("A forecast needs some runs. Call ask and tell first.")
        digits = torch.from_numpy(self._digits(total).T[self.regressor.encoder_.kept])
        errors = np.array(
            [s.scale * np.sqrt(s.posterior.forecast(digits)) for s in self.regressor.surfaces_]
        )
        return Forecast(*(errors[0].tolist() if self.y.ndim == 1 else errors.T))
