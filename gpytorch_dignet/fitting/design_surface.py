"""The regressor's exact path, for rows that are a digital net."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from .. import limits
from ..data.rows import Rows
from ..designs.posterior import DesignPosterior
from ..designs.recognition import Design, find_design, to_unit_cube
from ..designs.spectrum import Spectrum, fit_spectrum
from ..kernels.digital_shift_invariant_kernel import DigitalShiftInvariantKernel
from ..models.exact import DigitalNetGP
from ..nets.boxes import span
from ..nets.input_map import FADE_RATE
from ..nets.walsh import to_digits
from ..primitives.hadamard import fwht
from .job import Job


def recognise(rows: Rows, bounds: Tensor) -> Design | None:
    """Equal noise on a net within the bounds (2, d) makes everything diagonal."""
    if (rows.weights != rows.weights[0]).any() or (rows.known != rows.known[0]).any():
        return None
    return find_design(to_unit_cube(rows.x, *bounds)) if not len(rows) & (len(rows) - 1) else None


@dataclass(eq=False)
class DesignSurface:
    """``offset + scale * f`` for the exact posterior f. Past the bounds it fades to the prior."""

    posterior: DesignPosterior
    bounds: Tensor
    offset: float
    scale: float

    @classmethod
    def fit(
        cls, rows: Rows, design: Design, bounds: Tensor, loss: str, job: Job
    ) -> tuple[DesignSurface, int]:
        """Also returns the number of the optimiser's steps."""
        y, known = rows.targets[:, 0], float(rows.known[0])
        offset = float(y.mean())
        scale = float(y.std()) or abs(offset) or 1.0
        digits, targets = design.digits.to(y.device), (y[design.order] - offset) / scale
        spectrum, variance, noise, steps = fit_spectrum(
            digits, targets, known / scale**2, loss, job.report
        )
        posterior = DesignPosterior(spectrum, variance, noise, digits, fwht(targets))
        return cls(posterior, bounds, offset, scale), steps

    def on(self, design: Design, y: Tensor) -> DesignSurface:
        """The same hyperparameters, conditioned on another net."""
        coefficients = fwht((y[design.order] - self.offset) / self.scale)
        posterior = dataclasses.replace(
            self.posterior, digits=design.digits.to(y.device), coefficients=coefficients
        )
        return dataclasses.replace(self, posterior=posterior)

    def model(self, rows: Rows) -> DigitalNetGP:
        posterior, positive = self.posterior, Positive(torch.exp, torch.log)
        kernel = DigitalShiftInvariantKernel(order="learned", bounds=self.bounds.T)
        scaled = ScaleKernel(kernel, outputscale_constraint=positive)
        targets = (rows.targets[:, 0] - self.offset) / self.scale
        model = DigitalNetGP(rows.x, targets, GaussianLikelihood(noise_constraint=positive), scaled)
        kernel.weights, kernel.decay, kernel.smoothness, kernel.coupling = (
            posterior.spectrum.logs.exp()
        )
        scaled.outputscale, model.likelihood.noise = map(
            targets.new_tensor, (posterior.scale, posterior.noise)
        )
        return model.eval()

    @property
    def noise_variance(self) -> float:
        return self.posterior.noise * self.scale**2

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The digits of the nearest points of the cube, and the share of variance that stays."""
        unit = to_unit_cube(x, *self.bounds)
        distance = FADE_RATE * (unit - unit.clamp(0, 1)).abs().sum(1)
        return to_digits(unit.clamp(0, 1)).T.to(self.posterior.digits.device), 1 / (1 + distance**2)

    def moments(
        self, points: tuple[Tensor, Tensor], with_variance: bool
    ) -> tuple[Tensor, Tensor | None]:
        (mean, variance), kept = self.posterior.moments(points[0], with_variance), points[1]
        mean = self.offset + self.scale * kept.sqrt() * mean.cpu()
        if variance is None:
            return mean, None
        return mean, self.scale**2 * (kept * variance.cpu() + 1 - kept)

    def covariance(self, points: tuple[Tensor, Tensor]) -> Tensor:
        size = 24 * len(points[1]) * len(self.posterior.coefficients)
        limits.require_memory(size, "The joint covariance", "Ask for fewer rows.")
        inside, outside = points[1].sqrt(), (1 - points[1]).sqrt()
        covariance = self.posterior.covariance(points[0]).cpu() * inside.outer(inside)
        return self.scale**2 * (covariance + outside.outer(outside))

    def sampler(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        far = torch.from_numpy(np.random.default_rng(seed).normal(size=count))

        def evaluate(x: Tensor) -> Tensor:
            digits, kept = points = self.locate(x)
            near = self.posterior.draws(digits, [[seed, k] for k in range(count)]).cpu()
            deviations = kept.sqrt().unsqueeze(1) * near + (1 - kept).sqrt().outer(far)
            return self.moments(points, False)[0].unsqueeze(1) + self.scale * deviations

        return evaluate

    def _unit_box(self, box: Tensor) -> Tensor:
        unit = (box - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        if (unit < -1e-9).any() or (unit > 1 + 1e-9).any():
            raise ValueError(
                "On a designed experiment, the box must lie within the design's bounds."
            )
        return unit.clamp(0, 1)

    def average(self, box: Tensor, effort: int) -> tuple[float, float]:
        mean, variance = self.posterior.average(*self._unit_box(box))
        return self.offset + self.scale * mean, self.scale * variance**0.5

    def sobol_indices(self, box: Tensor) -> tuple[np.ndarray, np.ndarray]:
        indices, widths = torch.stack(self.posterior.sobol_indices()).nan_to_num(0).cpu()
        return indices.numpy(), widths.numpy()

    def to_tensors(self) -> dict[str, Tensor]:
        posterior, digits = self.posterior, self.posterior.digits
        numbers = [self.offset, self.scale, posterior.scale, posterior.noise]
        powers = 1 << torch.arange(digits.shape[1].bit_length() - 1)
        return {
            "generators": digits[:, powers] ^ digits[:, :1],
            "shift": digits[:, :1],
            "coefficients": posterior.coefficients,
            "spectrum": posterior.spectrum.logs,
            "bounds": self.bounds,
            "numbers": torch.tensor(numbers, dtype=torch.float64),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> DesignSurface:
        offset, scale, variance, noise = tensors["numbers"].tolist()
        unshifted = torch.from_numpy(span(tensors["generators"].numpy().T))
        digits = unshifted.T.contiguous() ^ tensors["shift"]
        posterior = DesignPosterior(
            Spectrum(tensors["spectrum"]), variance, noise, digits, tensors["coefficients"]
        )
        return cls(posterior, tensors["bounds"], offset, scale)
