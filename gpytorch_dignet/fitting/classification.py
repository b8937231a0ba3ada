"""The default policy for classification: plan the nets on the labels, then iterate the sites."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..data.shards import Shards
from ..data.spool import spooled
from ..data.training_set import TrainingSet
from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..likelihoods.links import Link
from ..planning.pilot import trainable
from ..primitives.interpolation import LANES
from ..solver import weight_space
from ..solver.cg import ConvergenceError
from ..solver.covariance import NetCovariance
from ..solver.laplace import MAX_PRIOR_VARIANCE, Laplace
from ..solver.sites import Sites, prior_offsets
from ..solver.training import optimise
from ..solver.weight_space import Batch, WeightSpace
from .job import Job
from .stages import plan, stages
from .surface import DENSE_SIZE, DRAW_TOLERANCE, Surface

#: The sites have settled when an update moves the means by this many standard deviations.
_SETTLED = 0.3
_WARM_UP, _MAX_UPDATES, _FINAL_ITERATIONS = 2, 100, 300


def _counts(rows: Rows) -> Tensor:
    return rows.targets * rows.weights.unsqueeze(1)


@dataclass
class ClassificationFit:
    """A kernel that L latent functions share, about constant ``offsets``."""

    kernel: DigitalNetInterpolationKernel
    link: Link
    inference: str
    offsets: Tensor
    seed: int
    num_steps: int = 0
    extra: float = 1.0
    freedom: float = 0.0

    @classmethod
    def fit(
        cls, whole: TrainingSet, link: Link, inference: str, bounds: Any, job: Job
    ) -> tuple[ClassificationFit, list[Surface]]:
        """Train, and condition on all rows. Their targets are the shares of the classes."""
        fit, start = job.ranks.first(lambda: cls._train(whole, link, inference, bounds, job))
        return fit, fit.condition(whole, start, job)

    @classmethod
    def _train(
        cls, whole: TrainingSet, link: Link, inference: str, bounds: Any, job: Job
    ) -> tuple[ClassificationFit, list[Surface]]:
        """Also returns the rough posterior that the last stage reached."""
        rows = whole.rows.to(job.device)
        shares = rows.targets[:, 1:] if rows.targets.shape[1] == 2 else rows.targets
        centred = shares - shares.mean(0)
        spread = centred.square().mean().sqrt()
        targets = (centred / spread).float() if spread > 1e-12 else None
        trust = (rows.weights / rows.typical_weight).sqrt()
        pilot = plan(whole, rows.x, targets, trust, bounds, job)
        offsets = prior_offsets(link, _counts(rows), inference)
        fit = cls(pilot.kernel, link, inference, offsets, job.seed)
        # The cleaner the pilot found the labels, the steeper the latent functions must be.
        within = rows.weights @ (shares * (1 - shares)).mean(1) / rows.weights.sum()
        noise = pilot.noise + (1 - pilot.noise) * float(within / (within + spread**2 + 1e-30))
        fit.extra = 10 * noise + 0.01
        fit.kernel.raw_net_weights += math.log(4 / (noise + 0.01))
        latest: list[Surface] = []
        for chosen, most, rate in stages(pilot, rows.x, job.seed):
            sites = fit._sites(rows[chosen], latest)
            latest.clear()
            for _ in range(_WARM_UP):
                sites.update(fit._spectrum())
            fit.num_steps += optimise(
                sites, fit._spectrum, trainable(fit.kernel), 1.5 * rate, most, job.report
            )
            fit.extra, latest = sites.extra, [*map(fit._rough, sites.tables())]
        fit.freedom = float((sites.precision * sites.variance).sum(0).max())
        return fit, latest

    def _rough(self, tables: Tensor) -> Surface:
        return Surface.from_blocks(self.kernel.geometry, [tables], LANES - 1)

    def _spectrum(self) -> Tensor:
        spectrum = self.kernel.spectrum()
        if self.inference != "laplace":
            return spectrum
        return spectrum * (2 * MAX_PRIOR_VARIANCE / spectrum.sum()).clamp_max(1)

    def _sites(self, rows: Rows, surfaces: list[Surface]) -> Sites:
        """The sites that these posteriors of the latent functions imply, if there are any."""
        points = self.kernel.geometry.input_map(rows.x)
        mean = points.new_zeros(len(self.offsets), len(rows), dtype=torch.float32)
        variance = torch.ones_like(mean)
        for latent, surface in enumerate(surfaces):
            mean[latent] = surface.mean_at(points) - surface.offset
            variance[latent] = surface.variance_at(points)
        rule = _counts(rows), self.link, self.inference, self.offsets
        layout = self.kernel.geometry.layout
        return Sites(layout, points, *rule, mean.T, variance.T, self.seed, self.extra)

    def condition(
        self, whole: TrainingSet, start: list[Surface], job: Job, resume: bool = False
    ) -> list[Surface]:
        """Iterate the sites of all rows, from a rough posterior whose list is used up.

        To ``resume``, that is the posterior from before the last of several shards was added.
        """
        rows = whole.rows.to(self.offsets.device)
        if whole.shards:
            arguments = whole.shards, rows, whole.multiplicity, start, job, resume
            surfaces, sharpness = self._in_passes(*arguments)
        else:
            surfaces, sharpness = job.ranks.first(lambda: self._in_memory(rows, start, job))
        for surface, offset in zip(surfaces, self.offsets.tolist(), strict=True):
            surface.offset = offset
            surface.mean *= sharpness
        return surfaces

    def _in_memory(self, rows: Rows, start: list[Surface], job: Job) -> tuple[list[Surface], float]:
        if weight_space.suits(len(rows), self.freedom):
            return self._in_passes(Shards.of(rows), rows, 1, start, job)
        geometry, spectrum, sites = self.kernel.geometry, self._spectrum(), self._sites(rows, start)
        start.clear()
        covariance = NetCovariance(geometry.layout, sites.points, spectrum)
        for _ in range(_MAX_UPDATES):
            job.report()
            moved = sites.update(spectrum, _SETTLED / 2, _FINAL_ITERATIONS)[1]
            if moved < _SETTLED or self.inference != "variational":
                break
        else:
            raise _unsettled()
        if self.inference == "laplace":
            prior_mean = self.offsets.expand(len(rows), -1)
            laplace = Laplace(covariance, self.link, _counts(rows), prior_mean, DENSE_SIZE)
            sites.settle_at(laplace.mode - prior_mean)
        count, surfaces = job.num_draws or (47 if len(self.offsets) <= 2 else 15), []
        for latent in range(len(self.offsets)):
            system, _, targets = sites.regression(covariance, latent)
            surfaces.append(Surface.condition(geometry, system, targets, count, self.seed)[0])
            job.report()
        return surfaces, sites.sharpness()

    def _in_passes(
        self,
        shards: Shards,
        sample: Rows,
        multiplicity: float,
        surfaces: list[Surface],
        job: Job,
        resume: bool = False,
    ) -> tuple[list[Surface], float]:
        """The same iteration in weight space. The sample tells when the sites have settled."""
        geometry, device = self.kernel.geometry, self.offsets.device
        watched, stored = self._sites(sample, surfaces), np.empty((0, 0))
        prior = NetCovariance(geometry.layout, watched.points, self._spectrum())
        spaces = [
            WeightSpace(prior, multiplicity * column, shards.num_rows, self.seed, shards.ranks)
            for column in watched.precision.T
        ]

        def with_sites() -> Iterator[tuple[int, Rows, Tensor]]:
            """Each batch with its stored precisions and weighted targets, (n, L, 2), if any."""
            done = 0
            for first, rows in shards.batches(device):
                yield first, rows, torch.tensor(stored[done : done + len(rows)], device=device)
                done += len(rows)

        def moved_sites() -> Iterator[np.ndarray]:
            for _, rows, old in with_sites():
                sites = self._sites(rows, surfaces)
                new = torch.stack([sites.precision, sites.weighted], dim=-1)
                yield (old.lerp(new, sites.damping) if len(old) else new).numpy(force=True)

        def batches(latent: int) -> Iterator[Batch]:
            for first, rows, sites in with_sites():
                yield Batch(first, geometry.input_map(rows.x), *sites[:, latent].T)

        solutions: list[Any] = [
            space.resume(surface.first_block(), surface.locate(shards.newest())) if resume else None
            for space, surface in zip(spaces, surfaces, strict=True)
        ]
        for _ in range(_MAX_UPDATES):
            stored, tolerances = spooled(moved_sites()), (_SETTLED, 2 * DRAW_TOLERANCE)
            for k, space in enumerate(spaces):
                solutions[k] = space.solve(
                    partial(batches, k), 0, tolerances, solutions[k], job.report
                )
                surfaces[k] = self._rough(space.tables(solutions[k]))
            before, watched = watched.mean, self._sites(sample, surfaces)
            moved = shards.ranks.first(partial(watched.distance, before))
            if moved < _SETTLED or self.inference == "dirichlet":
                break
        else:
            raise _unsettled()
        for k, space in enumerate(spaces):
            surfaces[k] = Surface.in_passes(
                geometry, space, partial(batches, k), job, solutions.pop(0)
            )
        return surfaces, shards.ranks.first(watched.sharpness)


def _unsettled() -> ConvergenceError:
    return ConvergenceError("The sites did not settle. Try inference='dirichlet'.")
