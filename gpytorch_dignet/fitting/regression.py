"""The default policy for one regression target: plan the nets, train in stages, and condition."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import scipy.stats
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from ..data.rows import Rows
from ..data.shards import Shards
from ..data.training_set import Output
from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..models.exact import DigitalNetGP
from ..planning.pilot import trainable
from ..solver import weight_space
from ..solver.covariance import NetCovariance
from ..solver.preconditioner import Preconditioner
from ..solver.system import build_system
from ..solver.training import Regression, optimise
from ..solver.weight_space import Batch, WeightSpace
from .job import Job
from .stages import plan, stages
from .surface import DENSE_SIZE, SMALL, Surface

#: Of very many rows, the residuals at about this many set the noise.
_CHECKED_ROWS = 50_000


def _replicate_freedom(rows: Rows) -> float:
    """Rows that repeat both x and y are taken for copies, which say nothing about the noise."""
    return float((rows.counts - 1)[rows.squares[:, 0] > 0].sum())


def _some(rows: Rows) -> Rows:
    return rows[:: len(rows) // _CHECKED_ROWS + 1]


def _calibration(residuals: Tensor, num_draws: float = math.inf) -> float:
    """The least change of all standard deviations that gives leave-one-out coverage near 95%.

    Under a wrong noise model, such as heavy tails, the likelihood's optimum does not have it.
    Scaling the kernel and the noise together leaves the mean as it is.
    """
    slack = 0.005 + (0.05 * 0.95 / len(residuals)) ** 0.5
    if slack >= 0.05:
        return 1.0
    low, high = np.quantile(residuals.abs().numpy(force=True), [0.95 - slack, 0.95 + slack])
    critical = scipy.stats.t.ppf(0.975, num_draws)  # if draws gave the residuals' scales
    return float(np.clip(np.clip(1, low / critical, high / critical), 0.5, 2))


@dataclass
class RegressionFit:
    """Hyperparameters for one target, which the kernel sees as ``(y - offset) / scale``.

    A row has the noise variance ``known + level / weight`` in those units. ``freedom`` is the
    number of parameters that the last stage of training determined, and ``is_stiff`` tells if its
    solves were slow.
    """

    kernel: DigitalNetInterpolationKernel
    level: float
    offset: float
    scale: float
    seed: int
    num_steps: int
    freedom: float
    is_stiff: bool

    @classmethod
    def fit(cls, output: Output, bounds: Any, job: Job) -> tuple[RegressionFit, Surface]:
        """Train, condition on all rows, and calibrate."""

        def in_memory() -> tuple[RegressionFit, Surface, float]:
            fit, preconditioner = cls._train(output, bounds, job)
            return fit, *fit._in_memory(output.rows, job, preconditioner)

        if output.whole.shards:
            fit = job.ranks.first(lambda: cls._train(output, bounds, job)[0])
            surface, factor = fit.condition(output, job)
        else:
            fit, surface, factor = job.ranks.first(in_memory)
        if not output.rows.known.any():
            fit.kernel.net_weights *= factor**2
            fit.level *= factor**2
            surface.draws = [block.mul_(factor) for block in surface.draws]
        return fit, surface

    @classmethod
    def _train(
        cls, output: Output, bounds: Any, job: Job
    ) -> tuple[RegressionFit, Preconditioner | None]:
        """Also returns a preconditioner, if one covers all the rows."""
        rows = output.rows
        unit, known = rows.typical_weight, rows.known[:, 0]
        trust = (rows.trusted_weights() / unit).clamp_min(1e-4)
        shares = trust.clamp_max(1) / trust.clamp_max(1).sum()
        offset = float(rows.targets[0, 0] + shares @ (rows.targets[:, 0] - rows.targets[0, 0]))
        within = rows.squares.sum() / rows.weights.sum() + known.median()
        spread = float(shares @ (rows.targets[:, 0] - offset).square() + within) ** 0.5
        scale = spread or abs(offset) or 1.0
        targets = ((rows.targets - offset) / scale).float()
        pilot = plan(output.whole, rows.x, targets if spread else None, trust, bounds, job)
        kernel, geometry, level = pilot.kernel, pilot.kernel.geometry, pilot.noise
        if known.any():
            level = max(level - float(known.median()) / scale**2, level / 10)
        if (freedom := _replicate_freedom(rows)) >= 10:  # replicates show the noise directly
            level = float(rows.squares.sum()) / freedom / unit / scale**2
        total, preconditioner = 0, None
        for chosen, most, rate in stages(pilot, rows.x, job.seed):
            part = rows[chosen]
            objective = Regression(
                geometry.layout,
                geometry.input_map(part.x),
                targets[chosen],
                level,
                job.seed,
                part.weights / unit,
                known[chosen] / scale**2,
                (float(part.squares.sum()) / unit / scale**2, _replicate_freedom(part)),
            )
            total += optimise(objective, kernel.spectrum, trainable(kernel), rate, most, job.report)
            level = objective.level.item()
            preconditioner = objective.solver.preconditioner if len(chosen) == len(rows) else None
        freedom = float(objective.degrees_of_freedom(kernel.spectrum().detach()).sum())
        training = job.seed, total, freedom, objective.solver.is_stiff
        return cls(kernel, level * unit, offset, scale, *training), preconditioner

    def _standardised(self, rows: Rows) -> tuple[Tensor, Tensor]:
        noise = rows.known[:, 0] / self.scale**2 + self.level / rows.weights
        return (rows.targets[:, 0] - self.offset) / self.scale, noise

    def _prior(self, rows: Rows) -> NetCovariance:
        geometry = self.kernel.geometry
        return NetCovariance(geometry.layout, geometry.input_map(rows.x), self.kernel.spectrum())

    def _in_memory(
        self, rows: Rows, job: Job, preconditioner: Preconditioner | None = None
    ) -> tuple[Surface, float]:
        if weight_space.suits(len(rows), self.freedom, self.is_stiff):
            return self._in_passes(Shards.of(rows), 0, rows, 1, job)
        (targets, noise), geometry = self._standardised(rows), self.kernel.geometry
        count = job.num_draws or (127 if len(rows) <= SMALL else 31)
        system = build_system(self._prior(rows), noise, DENSE_SIZE, preconditioner)
        surface, residuals = Surface.condition(geometry, system, targets, count, self.seed)
        surface.offset, surface.scale = self.offset, self.scale
        return surface, _calibration(residuals, count)

    def _in_passes(
        self,
        shards: Shards,
        target: int,
        sample: Rows,
        multiplicity: float,
        job: Job,
        earlier: Surface | None = None,
    ) -> tuple[Surface, float]:
        geometry = self.kernel.geometry

        def batches() -> Iterator[Batch]:
            for first, rows in shards.batches(sample.x.device):
                targets, noise = self._standardised(rows.target(target))
                points = geometry.input_map(rows.x)
                yield Batch(first, points, (1 / noise).float(), (targets / noise).float())

        precision = multiplicity / self._standardised(sample)[1]
        space = WeightSpace(
            self._prior(sample), precision, shards.num_rows, self.seed, shards.ranks
        )
        start = None
        if earlier:
            start = space.resume(earlier.first_block(), earlier.locate(shards.newest()))
        surface = Surface.in_passes(geometry, space, batches, job, start)
        surface.offset, surface.scale = self.offset, self.scale
        errors, variance = self._errors(rows := _some(sample), surface)
        noise = self._standardised(rows)[1].cpu() * self.scale**2
        kept = (1 - variance / noise).clamp_min(0.2)  # as the noise floor ensures
        return surface, _calibration(errors / kept / (noise + variance / kept).sqrt())

    def condition(
        self, output: Output, job: Job, earlier: Surface | None = None
    ) -> tuple[Surface, float]:
        """Condition on all rows, with the hyperparameters as they are.

        ``earlier`` is the surface from before the last shard was added, if there were others.
        Also returns the factor on all standard deviations that would calibrate them.
        """
        whole = output.whole
        if whole.shards is None:
            return job.ranks.first(lambda: self._in_memory(output.rows, job))
        rows = whole.shards, output.number, output.rows, whole.multiplicity
        return self._in_passes(*rows, job, earlier)

    def _errors(self, rows: Rows, surface: Surface) -> tuple[Tensor, Tensor]:
        """The residuals and latent variances, in the user's units."""
        points = surface.locate(rows.x)
        return rows.targets[:, 0].cpu() - surface.mean_at(points), surface.variance_at(points)

    def noise_variance(self, output: Output, surface: Surface) -> float:
        """That of a new observation of average weight, in the user's units."""
        rows, squares = output.rows, self.level * self.scale**2 * len(output.rows)
        if output.whole.is_pooled:  # cells show neither the noise nor the detail within them
            rows = _some(output.whole.sample.target(output.number))
            errors, variance = self._errors(rows, surface)
            squares = max(float(rows.weights @ (errors**2 + variance - rows.known[:, 0])), 0)
        return float((squares + rows.squares.sum()) / rows.weights.sum() + rows.known.mean())

    def model(self, rows: Rows) -> DigitalNetGP:
        targets, noise = self._standardised(rows)
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            likelihood = FixedNoiseGaussianLikelihood(noise)
        model = DigitalNetGP(rows.x, targets, likelihood, copy.deepcopy(self.kernel))
        model.mean_module.constant = targets.new_zeros(())
        return model.eval()
