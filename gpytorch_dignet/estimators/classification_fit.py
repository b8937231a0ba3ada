"""The default policy for classification: plan the nets on the labels, then iterate the sites."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..likelihoods.links import Link
from ..planning.pilot import trainable
from ..solver.cg import ConvergenceError
from ..solver.covariance import NetCovariance
from ..solver.laplace import MAX_PRIOR_VARIANCE, Laplace
from ..solver.sites import Sites, prior_offsets
from ..solver.training import optimise
from .regression_fit import DENSE_SIZE, stages
from .rows import Rows
from .surface import Surface

#: The sites have settled when an update moves the means by this many standard deviations.
_SETTLED = 0.3
_WARM_UP, _MAX_UPDATES = 2, 100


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
    _last: Sites | None = None

    @classmethod
    def train(
        cls,
        rows: Rows,
        link: Link,
        inference: str,
        bounds: Any,
        layout: str,
        seed: int,
        report: Callable[[], object],
    ) -> ClassificationFit:
        """Fit to rows whose targets are the shares of the classes."""
        shares = rows.targets[:, 1:] if rows.targets.shape[1] == 2 else rows.targets
        centred = shares - shares.mean(0)
        spread = centred.square().mean().sqrt()
        targets = (centred / spread).float() if spread > 1e-12 else None
        plan = DigitalNetInterpolationKernel.plan
        trust = (rows.weights / rows.typical_weight).sqrt()
        pilot = plan(rows.x, targets, bounds, layout, "linear", seed, trust)
        fit = cls(
            pilot.kernel, link, inference, prior_offsets(link, _counts(rows), inference), seed
        )
        # The cleaner the pilot found the labels, the steeper the latent functions must be.
        fit.extra = 10 * pilot.noise + 0.01
        fit.kernel.raw_net_weights += math.log(4 / (pilot.noise + 0.01))
        for chosen, most, rate in stages(pilot, rows.x, seed):
            sites = fit._sites(rows[chosen])
            for _ in range(_WARM_UP):
                sites.update(fit._spectrum())
            fit.num_steps += optimise(
                sites, fit._spectrum, trainable(fit.kernel), 1.5 * rate, most, report
            )
            fit.extra = sites.extra
        return fit

    def _spectrum(self) -> Tensor:
        spectrum = self.kernel.spectrum()
        if self.inference != "laplace":
            return spectrum
        return spectrum * (2 * MAX_PRIOR_VARIANCE / spectrum.sum()).clamp_max(1)

    def _sites(self, rows: Rows) -> Sites:
        """Start from the latest sites' posterior, if there is one."""
        geometry = self.kernel.geometry
        points = geometry.input_map(rows.x)
        mean = points.new_zeros(len(rows), len(self.offsets))
        variance = torch.ones_like(mean)
        if self._last is not None:
            mean, variance = self._last.predict(points)
        arguments = (
            _counts(rows),
            self.link,
            self.inference,
            self.offsets,
            mean,
            variance,
            self.seed,
        )
        self._last = Sites(geometry.layout, points, *arguments, self.extra)
        return self._last

    def condition(
        self, rows: Rows, num_draws: int | None, report: Callable[[], object]
    ) -> list[Surface]:
        rows = rows.pooled(self.kernel.geometry)
        geometry, spectrum, sites = self.kernel.geometry, self._spectrum(), self._sites(rows)
        covariance = NetCovariance(geometry.layout, geometry.input_map(rows.x), spectrum)
        for _ in range(_MAX_UPDATES):
            report()
            if (
                sites.update(spectrum, _SETTLED / 2)[1] < _SETTLED
                or self.inference != "variational"
            ):
                break
        else:
            raise ConvergenceError(
                "The variational sites did not settle. Try inference='dirichlet'."
            )
        if self.inference == "laplace":
            prior_mean = self.offsets.expand(len(rows), -1)
            laplace = Laplace(covariance, self.link, _counts(rows), prior_mean, DENSE_SIZE)
            sites.settle_at(laplace.mode - prior_mean)
        sharpness = sites.sharpness()
        self._last = None
        count, surfaces = num_draws or (47 if len(self.offsets) <= 2 else 15), []
        for latent, offset in enumerate(self.offsets.tolist()):
            system, _, targets = sites.regression(covariance, latent)
            surfaces.append(Surface.condition(geometry, system, targets, count, self.seed)[0])
            surfaces[-1].offset = offset
            surfaces[-1].mean *= sharpness
            report()
        return surfaces
