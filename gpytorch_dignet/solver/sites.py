"""Classification as regression: each row's likelihood stands in as one Gaussian *site* per latent.

Variational sites take the likelihood's gradient and curvature averaged over the current
posterior (conjugate-computation variational inference, Khan and Lin 2017). Laplace sites take
them at the posterior mean. Dirichlet sites are fixed. With the sites held still, the gradient in
the hyperparameters is that of the regression.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import scipy.optimize
import torch
from torch import Tensor

from ..likelihoods.links import Link
from ..primitives.interpolation import LANES
from ..primitives.layout import Layout
from .covariance import NetCovariance
from .system import IterativeSystem
from .training import PriorDraws

_DIRICHLET_PRIOR = 0.01
_LEAST_PRECISION = 1e-6
_CALIBRATION_VALUES = 100_000
#: Rows are left out of a latent's solve while they hold this little of its precision in all.
_IDLE_SHARE = 0.002


def prior_offsets(link: Link, counts: Tensor, inference: str) -> Tensor:
    """The latent values that give the classes' overall shares, (L,)."""
    if inference == "dirichlet":
        precision, weighted = _dirichlet_sites(counts)
        return weighted.sum(0) / precision.sum(0)
    return link.from_shares(counts.sum(0) / counts.sum())


def _dirichlet_sites(counts: Tensor) -> tuple[Tensor, Tensor]:
    precision = weighted = torch.zeros_like(counts)
    for alpha, rows in (
        (1 + _DIRICHLET_PRIOR, counts),
        (_DIRICHLET_PRIOR, counts.sum(1, True) - counts),
    ):
        variance = math.log(1 / alpha + 1)
        precision = precision + rows / variance
        weighted = weighted + rows / variance * (math.log(alpha) - variance / 2)
    return precision, weighted


class Sites:
    """The sites and posterior marginals of L latent functions about their ``offsets``, all (n, L).

    This is an objective for :func:`~gpytorch_dignet.solver.training.optimise`.
    """

    def __init__(
        self,
        layout: Layout,
        points: Tensor,
        counts: Tensor,
        link: Link,
        inference: str,
        offsets: Tensor,
        mean: Tensor,
        variance: Tensor,
        seed: int,
        extra: float,
    ) -> None:
        self._layout, self.points, self._counts = layout, points, counts.float()
        self._link, self._inference, self._offsets = link, inference, offsets.float()
        self.mean, self.variance = mean.float(), variance.float()
        # Dirichlet sites know nothing of wrong labels, so they get a learned extra variance.
        self._raw_extra = self.mean.new_tensor(math.log(extra)).requires_grad_()
        self.precision, self.weighted = self._proposal()
        self._seed = seed
        self.parameters = [self._raw_extra] if inference == "dirichlet" else []
        self.num_observations = len(counts)

    @cached_property
    def _draws(self) -> PriorDraws:
        return PriorDraws(self._layout, self.points, LANES, self._seed)

    @cached_property
    def _solutions(self) -> Tensor:
        return self.mean.new_zeros(len(self._offsets), len(self._counts), LANES)

    @property
    def damping(self) -> float:
        """Competing classes each take the whole step, so between them they would overshoot."""
        return 0.8 if len(self._offsets) == 1 else 0.6

    def distance(self, other_mean: Tensor) -> float:
        """The root mean square distance to another mean, in posterior standard deviations."""
        moved = (self.precision * (self.mean - other_mean).square()).sum()
        return float(moved / (self.precision * self.variance).sum()) ** 0.5

    @property
    def extra(self) -> float:
        return math.exp(self._raw_extra.item())

    def _proposal(self) -> tuple[Tensor, Tensor]:
        """Each site's precision, and its precision times its target."""
        if self._inference == "dirichlet":
            precision, weighted = _dirichlet_sites(self._counts)
            noisier = 1 / (1 / precision + self.extra / self._counts.sum(1, keepdim=True))
            return noisier, noisier * (weighted / precision - self._offsets)
        latent = self.mean + self._offsets
        if self._inference == "laplace":
            gradient, precision = self._link.derivatives(latent, self._counts)
        else:
            gradient, precision = self._link.expected_derivatives(
                latent, self.variance, self._counts
            )
        # A confidently wrong row has a gradient but no curvature; this bounds its step.
        precision = precision.maximum(gradient.abs() / 8).clamp_min(_LEAST_PRECISION)
        return precision, precision * self.mean + gradient

    def regression(
        self, covariance: NetCovariance, latent: int
    ) -> tuple[IterativeSystem, Tensor, Tensor]:
        """One latent's system on the rows that matter to it, those rows, and their targets."""
        precision = self.precision[:, latent]
        ordered, order = precision.sort()
        idle = torch.searchsorted(ordered.double().cumsum(0), _IDLE_SHARE * ordered.sum())
        rows = order[idle:].sort().values
        system = IterativeSystem(covariance.take(rows), 1 / precision[rows])
        return system, rows, self.weighted[rows, latent] / precision[rows]

    @torch.no_grad()
    def update(
        self, spectrum: Tensor, tolerance: float = 0.3, most: int = 50
    ) -> tuple[Tensor, float]:
        """Recompute the marginals and move the sites toward what they imply.

        Returns the gradient in the spectrum, and how far the means moved. That distance and the
        ``tolerance`` of the solves, of at ``most`` so many steps, are in posterior standard
        deviations.
        """
        self._spectrum = spectrum
        if self._inference == "dirichlet":
            self.settle_at(self.mean)
        covariance, before = NetCovariance(self._layout, self.points, spectrum), self.mean
        functions, gradient = self._draws.functions(covariance), torch.zeros_like(spectrum)
        signs = spectrum.new_full((LANES,), 1 / (LANES - 1))
        signs[0] = -1
        for latent, solution in enumerate(self._solutions):
            system, rows, targets = self.regression(covariance, latent)
            root_noise = system.noise.sqrt().float().unsqueeze(1)
            rhs = functions[rows].addcmul_(self._draws.errors[rows], root_noise)
            rhs[:, 0] = targets
            found = system.improve(rhs, solution[rows], tolerance, most, smooth=True)
            solution.zero_()[rows] = found
            gradient += covariance.take(rows).energy(found, signs) / 2
        self.mean, self.variance = self._marginals(covariance, functions)
        for site, proposal in zip((self.precision, self.weighted), self._proposal(), strict=True):
            site.lerp_(proposal, self.damping)
        return gradient, self.distance(before)

    def _marginals(self, covariance: NetCovariance, functions: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = [], []
        for solution in self._solutions:
            rows = solution.any(1)
            fitted = covariance.take(rows).matmul(solution[rows], covariance)
            means.append(fitted[:, 0].clone())
            variances.append(fitted.sub_(functions)[:, 1:].square_().mean(1))
        return torch.stack(means, dim=1), torch.stack(variances, dim=1)

    def tables(self) -> Iterator[Tensor]:
        """For each latent, the mean and then draws about it, as of the last update."""
        covariance = NetCovariance(self._layout, self.points, self._spectrum)
        prior = self._draws.tables(covariance)
        prior[:, 0] = 0
        return (covariance.lift(solution).sub_(prior) for solution in self._solutions)

    def sharpness(self) -> float:
        """The factor on the posterior mean that best predicts each row from the others.

        Gaussian approximations are too unsure of well separated classes. Leaving out a row that
        merges many copies overstates the errors, so only Dirichlet sites may get less than one.
        """
        variance = self.variance / (1 - self.variance * self.precision).clamp_min(0.2)
        mean = self.mean - variance * (self.weighted - self.precision * self.mean)
        rows = slice(None, None, mean.numel() // _CALIBRATION_VALUES + 1)
        mean, variance, counts = mean[rows].float(), variance[rows].float(), self._counts[rows]
        unit = float(counts.sum(1).mean())

        def loss(log_factor: float) -> float:
            latent = self._offsets + math.exp(log_factor) * mean
            probabilities = self._link.probabilities(latent, variance)
            return 4 * log_factor**2 - float((counts * (probabilities + 1e-6).log()).sum()) / unit

        options, bounds = {"xatol": 0.03}, (-0.7 if self._inference == "dirichlet" else 0, 1.2)
        return math.exp(scipy.optimize.minimize_scalar(loss, bounds=bounds, options=options).x)

    def settle_at(self, mean: Tensor) -> None:
        """Take the sites that this posterior mean implies, without damping."""
        self.mean = mean.float()
        self.precision, self.weighted = self._proposal()

    def loss(self, spectrum: Tensor) -> Tensor:
        gradient, squares = self.update(spectrum.detach())[0], self._solutions.square().sum(0)
        by_noise = (squares[:, 1:].mean(1) - squares[:, 0]) / 2
        return spectrum @ gradient + self._raw_extra.exp() * (by_noise / self._counts.sum(1)).sum()
