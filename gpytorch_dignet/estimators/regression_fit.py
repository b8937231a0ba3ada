"""The default policy for one regression target: plan the nets, train in stages, and condition."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import scipy.stats
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..models.exact import DigitalNetGP
from ..planning.pilot import Pilot, trainable
from ..planning.proposals import training_rows
from ..solver.covariance import NetCovariance
from ..solver.preconditioner import Preconditioner
from ..solver.system import build_system
from ..solver.training import Regression, optimise
from .rows import Rows
from .surface import SMALL, Surface

#: Rows, most steps and step size. The first stage moves far, and the last adjusts to more rows.
STAGES = ((16_000, 6, 0.45), (120_000, 3, 0.25))
#: Systems of up to this many rows are solved with a Cholesky factor.
DENSE_SIZE = 400
_CURVATURE_SHARE = 0.02


def stages(pilot: Pilot, x: Tensor, seed: int) -> list[tuple[np.ndarray, int, float]]:
    """The rows, most steps and step size of each stage of training."""
    rng, input_map = np.random.default_rng(seed), pilot.kernel.geometry.input_map
    (first, steps, rate), (last, more, slower) = STAGES
    if len(x) <= 1.25 * first:
        return [(np.arange(len(x)), (steps + more) * (3 if len(x) <= SMALL else 1), rate)]
    patches = input_map if pilot.is_ladder else None
    subsets = (
        training_rows(rng, patches, x, count) for count in (first * (1 + pilot.is_ladder), last)
    )
    return list(zip(subsets, (steps, more), (rate, slower), strict=True))


def _replicate_freedom(rows: Rows) -> float:
    """Rows that repeat both x and y are taken for copies, which say nothing about the noise."""
    return float((rows.counts - 1)[rows.squares[:, 0] > 0].sum())


def _calibration(residuals: Tensor, num_draws: int) -> float:
    """The least change of all standard deviations that gives leave-one-out coverage near 95%.

    Under a wrong noise model, such as heavy tails, the likelihood's optimum does not have it.
    Scaling the kernel and the noise together leaves the mean as it is.
    """
    slack = 0.005 + (0.05 * 0.95 / len(residuals)) ** 0.5
    if slack >= 0.05:
        return 1.0
    low, high = np.quantile(residuals.abs().numpy(force=True), [0.95 - slack, 0.95 + slack])
    critical = scipy.stats.t.ppf(0.975, num_draws)  # the residuals' scales come from the draws
    return float(np.clip(np.clip(1, low / critical, high / critical), 0.5, 2))


@dataclass
class RegressionFit:
    """Hyperparameters for one target, which the kernel sees as ``(y - offset) / scale``.

    A row has the noise variance ``known + level / weight`` in those units.
    """

    kernel: DigitalNetInterpolationKernel
    level: float
    offset: float
    scale: float
    num_steps: int = 0

    @classmethod
    def train(
        cls,
        rows: Rows,
        known: Tensor,
        bounds: Any,
        layout: str,
        seed: int,
        report: Callable[[], object],
    ) -> tuple[RegressionFit, Preconditioner | None]:
        """Fit to rows with one target. Also returns a preconditioner, if one covers all rows."""
        unit = rows.typical_weight
        trust = (rows.weights / unit / (1 + known / known.median().clamp_min(1e-300))).clamp_min(
            1e-4
        )
        trust = trust * (2 if known.median() > 0 else 1)  # so that the typical row has 1
        shares = trust.clamp_max(1) / trust.clamp_max(1).sum()
        offset = float(rows.targets[0, 0] + shares @ (rows.targets[:, 0] - rows.targets[0, 0]))
        within = rows.squares.sum() / rows.weights.sum() + known.median()
        spread = float(shares @ (rows.targets[:, 0] - offset).square() + within) ** 0.5
        scale = spread or abs(offset) or 1.0
        targets = ((rows.targets - offset) / scale).float()
        plan = DigitalNetInterpolationKernel.plan
        pilot = plan(rows.x, targets if spread else None, bounds, layout, "linear", seed, trust)
        kernel, geometry, level = pilot.kernel, pilot.kernel.geometry, pilot.noise
        if known.any():
            level = max(level - float(known.median()) / scale**2, level / 10)
        if (freedom := _replicate_freedom(rows)) >= 10:  # replicates show the noise directly
            level = float(rows.squares.sum()) / freedom / unit / scale**2
        total, preconditioner = 0, None
        for chosen, most, rate in stages(pilot, rows.x, seed):
            part = rows[chosen]
            objective = Regression(
                geometry.layout,
                geometry.input_map(part.x),
                targets[chosen],
                level,
                seed,
                part.weights / unit,
                known[chosen] / scale**2,
                (float(part.squares.sum()) / unit / scale**2, _replicate_freedom(part)),
            )
            total += optimise(objective, kernel.spectrum, trainable(kernel), rate, most, report)
            level = objective.level.item()
            preconditioner = objective.preconditioner if len(chosen) == len(rows) else None
        return cls(kernel, level * unit, offset, scale, total), preconditioner

    def _standardised(self, rows: Rows, known: Tensor) -> tuple[Tensor, Tensor]:
        noise = known / self.scale**2 + self.level / rows.weights
        return (rows.targets[:, 0] - self.offset) / self.scale, noise

    def condition(
        self,
        rows: Rows,
        known: Tensor,
        num_draws: int | None,
        seed: int,
        preconditioner: Preconditioner | None = None,
        calibrate: bool = False,
    ) -> Surface:
        geometry, (targets, noise) = self.kernel.geometry, self._standardised(rows, known)
        pooled = Rows.single(rows.x, targets.unsqueeze(1), 1 / noise).pooled(geometry)
        if len(pooled) < len(rows):
            # A centroid misses the curvature in its cell, by a small share of the signal there.
            freedom = pooled.counts - 1
            signal = (pooled.squares[:, 0] - freedom - 3 * (2 * freedom).sqrt()).relu()
            targets, noise = pooled.targets[:, 0], (1 + _CURVATURE_SHARE * signal) / pooled.weights
            preconditioner, calibrate = None, False
        covariance = NetCovariance(
            geometry.layout, geometry.input_map(pooled.x), self.kernel.spectrum()
        )
        system = build_system(covariance, noise, DENSE_SIZE, preconditioner)
        count = num_draws or (127 if len(rows) <= SMALL else 31)
        surface, residuals = Surface.condition(geometry, system, targets, count, seed)
        if calibrate and not known.any():
            factor = _calibration(residuals, count)
            self.kernel.net_weights *= factor**2
            self.level *= factor**2
            surface.draws = [block.mul_(factor) for block in surface.draws]
        surface.offset, surface.scale = self.offset, self.scale
        return surface

    def noise_variance(self, rows: Rows, known: Tensor) -> float:
        """That of a new observation of average weight, in the user's units."""
        squares = self.level * self.scale**2 * len(rows) + rows.squares.sum()
        return float(squares / rows.weights.sum() + known.mean())

    def model(self, rows: Rows, known: Tensor) -> DigitalNetGP:
        targets, noise = self._standardised(rows, known)
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            likelihood = FixedNoiseGaussianLikelihood(noise)
        model = DigitalNetGP(rows.x, targets, likelihood, copy.deepcopy(self.kernel))
        model.mean_module.constant = targets.new_zeros(())
        return model.eval()
