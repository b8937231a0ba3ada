"""The fixed map from users' units to the points that the nets read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..primitives import compiled_warp, runtime

_NUM_QUANTILES = 33
#: Rows mapped at a time, which bounds the float64 temporaries.
_CHUNK = 1 << 14
#: How fast the nets fade outside the cube: to half their variance a quarter of a range away.
FADE_RATE = 4.0


@dataclass(frozen=True, eq=False)
class Warp:
    """An increasing, piecewise linear function of each column, continued linearly at both ends."""

    knots: np.ndarray  # (columns, Q), strictly increasing
    levels: np.ndarray  # (columns, Q)

    @classmethod
    def linear(cls, low: np.ndarray, high: np.ndarray) -> Warp:
        """Send ``low`` to 0 and ``high`` to 1."""
        high = np.where(high > low, high, low + np.maximum(np.abs(low), 1))
        return cls(np.stack([low, high], axis=1), np.tile([0.0, 1.0], (len(low), 1)))

    @classmethod
    def from_quantiles(cls, x: np.ndarray, share: float) -> Warp:
        """Blend ranks, with weight ``share``, and a linear map, over the range of ``x``.

        Tied values count once at most per quantile, so a common value does not leave a gap.
        """
        ends = cls.linear(x.min(0), x.max(0)).knots
        count = int(np.clip(len(x) ** 0.5 / 2, 2, _NUM_QUANTILES))  # few rows, few kinks
        quantiles = np.quantile(x, np.linspace(0, 1, count), axis=0, method="nearest")
        knots, levels = np.empty((2, x.shape[1], _NUM_QUANTILES + 2))
        for j, (low, high) in enumerate(ends):
            inner = np.unique([*quantiles[:, j], high])
            rank = np.linspace(0, 1, len(inner))
            level = share * rank + (1 - share) * (inner - low) / (high - low)
            beyond = np.arange(1, _NUM_QUANTILES + 2 - len(inner))
            knots[j] = np.r_[2 * low - high, inner, high + beyond * (high - low)]
            levels[j] = np.r_[-1, level, 1 + beyond]
        return cls(knots, levels)

    def __call__(self, x: Tensor) -> Tensor:
        """Warp float64 values of shape (columns, n)."""
        knots, levels = x.new_tensor(self.knots), x.new_tensor(self.levels)
        slopes = levels.diff() / knots.diff()
        if knots.shape[1] == 2:
            return (x - knots[:, :1]) * slopes + levels[:, :1]
        if runtime.is_compiled(x) and not x.requires_grad:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
            arrays = self.knots, self.levels, slopes.numpy(), out.copy_(x).numpy()
            runtime.launch(compiled_warp.warp_, 8 * x.numel(), *arrays)
            return out
        piece = torch.searchsorted(knots[:, 1:-1].contiguous(), x.detach().contiguous())
        return (x - knots.gather(1, piece)) * slopes.gather(1, piece) + levels.gather(1, piece)


@dataclass(frozen=True, eq=False)
class InputMap:
    """Warp each column into the unit cube, and append oblique features, which are warped again.

    Three more rows follow the features. They hand a point over from the nets, which cover the
    cube, to one *outer* net as the point leaves it, so that predictions return to the prior:
    the place on the outer net, the gain of the nets, and the gain of the outer net.
    """

    warp: Warp
    directions: np.ndarray  # (oblique features, d)
    oblique_warp: Warp
    fade_rates: np.ndarray  # (d,)

    @classmethod
    def from_warp(cls, warp: Warp) -> InputMap:
        d, none = len(warp.knots), np.empty(0)
        return cls(warp, np.empty((0, d)), Warp.linear(none, none), np.full(d, FADE_RATE))

    @property
    def num_dims(self) -> int:
        return len(self.fade_rates)

    @property
    def num_features(self) -> int:
        return self.num_dims + len(self.directions)

    def __call__(self, x: Tensor) -> Tensor:
        """Map rows (n, d) to float64 points (features + 3, n), differentiably."""
        return torch.cat([self._map(chunk.T.double()) for chunk in x.split(_CHUNK)], dim=1)

    def _map(self, x: Tensor) -> Tensor:
        warped = self.warp(x).clamp(-1e30, 1e30)
        rows = [warped.clamp(0, 1)]
        if len(self.directions):
            rows.append(self.oblique_warp(x.new_tensor(self.directions) @ rows[0]).clamp(0, 1))
        excess, rates = warped - rows[0], x.new_tensor(self.fade_rates)
        distance = rates @ excess.abs()
        inside = (1 + distance**2).rsqrt()
        outer = 0.5 + (rates @ excess).atan() / torch.pi
        return torch.cat([*rows, torch.stack([outer, inside, distance * inside])])
