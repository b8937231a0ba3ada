"""What the regressor reports about a fitted function as a whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..data.encoder import Encoder
from ..nets.construction import as_bounds


@dataclass(frozen=True)
class SobolIndices:
    """Each column's share of the function's variance, alone and with all its interactions.

    The indices have shape (d,), or (T, d) for several targets. Each 95% interval stacks its lower
    and upper ends in front of that.
    """

    first_order: np.ndarray
    total_order: np.ndarray
    first_order_interval: np.ndarray
    total_order_interval: np.ndarray


@dataclass(frozen=True)
class MainEffects:
    """The function's average over slabs of each column. All three arrays are (d, slabs)."""

    names: list[str]
    centres: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def plot(self) -> Any:
        """Return a matplotlib figure of each curve with its 95% band."""
        from matplotlib import pyplot as plt

        columns = min(len(self.names), 4)
        rows = -(-len(self.names) // columns)
        size = 3 * columns + 0.5, 2.8 * rows
        figure, axes = plt.subplots(
            rows, columns, sharey=True, squeeze=False, figsize=size, layout="constrained"
        )
        for axis, name, x, mean, std in zip(
            axes.flat, self.names, self.centres, self.mean, self.std, strict=False
        ):
            axis.fill_between(x, mean - 1.96 * std, mean + 1.96 * std, alpha=0.3, linewidth=0)
            axis.plot(x, mean)
            axis.locator_params(axis="x", nbins=4)
            axis.set_xlabel(name, parse_math=False, usetex=False)
        for axis in axes.flat[len(self.names) :]:
            axis.remove()
        figure.supylabel("average over the other columns", fontsize="medium")
        return figure


class Sensitivity:
    """Integrals of the fitted function, for inputs that are uniform in the user's units.

    They are over the ``bounds``, or else the unit cube for a net, or else the training range.
    On a net they are exact. Elsewhere they come from the posterior draws by quasi-Monte Carlo,
    whose error is included.
    """

    encoder_: Encoder
    surfaces_: list[Any]
    _box: np.ndarray
    _single_target: bool

    def _encoded(self, box: np.ndarray) -> Tensor:
        return torch.tensor(self.encoder_.encode_bounds(box).T)

    def average(self, box: Any = None) -> tuple[Any, Any]:
        """The posterior mean and standard deviation of the average over ``box`` or the bounds.

        Args:
            box: ``(low, high)`` for each column.
        """
        check_is_fitted(self)
        corners = self._encoded(self._box if box is None else as_bounds(box, self._box.shape[1]))
        mean, std = np.transpose([surface.average(corners, 13) for surface in self.surfaces_])
        return (float(mean[0]), float(std[0])) if self._single_target else (mean, std)

    def sobol_indices(self) -> SobolIndices:
        """First-order and total Sobol' indices, with 95% intervals."""
        check_is_fitted(self)
        found = np.array(
            [surface.sobol_indices(self._encoded(self._box)) for surface in self.surfaces_]
        )
        table = np.zeros((2, 2, len(found), len(self.encoder_.kinds)))
        table[..., self.encoder_.kept] = np.moveaxis(found, 0, 2)
        indices, widths = table[:, :, 0] if self._single_target else table
        intervals = np.stack([indices - widths, indices + widths], axis=1).clip(0, 1)
        return SobolIndices(*indices.clip(0, 1), *intervals)

    def main_effects(self, num_slabs: int = 32, target: int = 0) -> MainEffects:
        """The average over all other columns, as a curve in each column, with its uncertainty."""
        check_is_fitted(self)
        edges, d = np.linspace(self._box[0], self._box[1], num_slabs + 1).T, self._box.shape[1]
        moments = np.empty((2, d, num_slabs))
        for j, k in np.ndindex(d, num_slabs):
            slab = self._box.copy()
            slab[:, j] = edges[j, k : k + 2]
            moments[:, j, k] = self.surfaces_[target].average(self._encoded(slab), 8)
        names = self.encoder_.names or [f"x{j}" for j in range(d)]
        return MainEffects(names, (edges[:, 1:] + edges[:, :-1]) / 2, *moments)
