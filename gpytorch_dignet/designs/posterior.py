"""The exact posterior on a net, under the learned digitally shift invariant kernel.

The prior mean is an unknown constant. Each Walsh function equals one of the n Hadamard columns
on the net, up to sign, so a sum over all Walsh functions that alias together is one eigenvalue.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..nets import walsh
from ..primitives import series
from ..primitives.hadamard import fwht
from .spectrum import Spectrum, eigenvalues, subnet

#: Entries of the largest block of cross-covariances.
_BLOCK = 1 << 17
#: The number of products of one-dimensional processes that make up a draw from the prior.
_TERMS = 8


@dataclass(frozen=True, eq=False)
class DesignPosterior:
    """For a kernel ``scale * spectrum``, and targets whose transform is ``coefficients``."""

    spectrum: Spectrum
    scale: float
    noise: float
    digits: Tensor
    coefficients: Tensor

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return eigenvalues(self.spectrum.column(self.digits)) + self.noise / self.scale

    @cached_property
    def _precisions(self) -> Tensor:
        """The constant's is zero, since the mean is unknown."""
        return torch.nn.functional.pad(self._eigenvalues[1:].reciprocal(), (1, 0))

    @cached_property
    def _prior_variance(self) -> Tensor:
        return self.spectrum.column(self.digits[:, :1])[0]

    def _weights(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel's weights and the constant in the mean, for transformed targets (..., n)."""
        n = len(self._precisions)
        return fwht(coefficients * self._precisions), coefficients[..., 0] / n**0.5

    def _parts(self, cross: Tensor) -> tuple[Tensor, Tensor]:
        """Return V and b, where the posterior covariance is ``K - V V^T + b + b^T``."""
        transformed, n = fwht(cross), cross.shape[1]
        shift = self._eigenvalues[0] / (2 * n) - transformed[:, 0] / n**0.5
        return transformed.mul_(self._precisions.sqrt()), shift

    def _variance(self, cross: Tensor, prior: Tensor) -> Tensor:
        root, shift = self._parts(cross)
        explained = torch.linalg.vector_norm(root, dim=1) ** 2
        return self.scale * (prior - explained + 2 * shift).clamp_min(0)

    def _blocks(self, digits: Tensor) -> Iterator[Tensor]:
        size = max(_BLOCK // self.digits.shape[1], 4)
        return (
            series.products(part, self.digits, self.spectrum.tables)
            for part in digits.split(size, 1)
        )

    def moments(self, digits: Tensor, with_variance: bool) -> tuple[Tensor, Tensor | None]:
        """At points (d, q): O(n d) each for the mean, and O(n log n) more for the variance."""
        weights, constant = self._weights(self.coefficients)
        means, variances = [], []
        for cross in self._blocks(digits):
            means.append(cross @ weights + constant)
            if with_variance:
                variances.append(self._variance(cross, self._prior_variance))
        return torch.cat(means), torch.cat(variances) if with_variance else None

    def covariance(self, digits: Tensor) -> Tensor:
        root, shift = map(torch.cat, zip(*map(self._parts, self._blocks(digits)), strict=True))
        prior = series.products(digits, digits, self.spectrum.tables)
        return self.scale * (prior - root @ root.T + shift + shift.unsqueeze(1))

    @property
    def _resolution(self) -> int:
        """Digits past these hold a negligible share of what the net leaves unresolved."""
        return self.digits.shape[1].bit_length() + 3

    def _prior_draw(self, boxes: Tensor, roots: list[Tensor], rng: np.random.Generator) -> Tensor:
        """A sum of products of one-dimensional processes, which has the prior's covariance."""
        terms = self.coefficients.new_full((_TERMS, 1), (self.scale / _TERMS) ** 0.5)
        for box, root in zip(boxes, roots, strict=True):
            signs = root.new_tensor(rng.choice([-1.0, 1.0], (_TERMS, len(root))))
            terms = terms * fwht(root * signs)[:, box]
        return terms.sum(0)

    def draws(self, digits: Tensor, seeds: list[list[int]]) -> Tensor:
        """Posterior draws less the mean, (q, draws), at points (d, q), by Matheron's rule."""
        n, places = self.digits.shape[1], min(self._resolution, 18)
        boxes = torch.cat([self.digits, digits], dim=1) >> (walsh.PRECISION - places)
        roots = [
            (self.spectrum.coefficients(j, places) * 2**places).sqrt() for j in range(len(boxes))
        ]
        observed, hidden = [], []
        for rng in map(np.random.default_rng, seeds):
            prior = self._prior_draw(boxes, roots, rng)
            observed.append(prior[:n] + prior.new_tensor(rng.normal(0, self.noise**0.5, n)))
            hidden.append(prior[n:])
        weights, constant = self._weights(fwht(torch.stack(observed)))
        fitted = torch.cat([cross @ weights.T for cross in self._blocks(digits)]) + constant
        return torch.stack(hidden, dim=1) - fitted

    def average(self, low: Tensor, high: Tensor) -> tuple[float, float]:
        """The mean and variance of the function's average over a box within the unit cube."""
        cross, prior = torch.ones_like(self.coefficients), self.coefficients.new_ones(())
        places = min(max(self._resolution, 16), 22)
        for j in ((low > 0) | (high < 1)).nonzero().flatten().tolist():
            edges = torch.linspace(0, 1, (1 << places) + 1).to(cross).clamp(low[j], high[j])
            box = fwht(edges.diff() / (high[j] - low[j])) * 2 ** (places / 2)
            filtered = box * self.spectrum.coefficients(j, places)
            boxes = self.digits[j] >> (walsh.PRECISION - places)
            cross = cross * fwht(filtered)[boxes] * 2 ** (places / 2)
            prior = prior * (box @ filtered)
        weights, constant = self._weights(self.coefficients)
        return float(cross @ weights + constant), float(self._variance(cross.unsqueeze(0), prior))

    def forecast(self, digits: Tensor) -> tuple[float, float]:
        """The variance of the average, and the mean variance of a prediction, on another net."""
        other, n = dataclasses.replace(self, digits=digits), digits.shape[1]
        places = np.random.default_rng(0).integers(2**walsh.PRECISION, size=(len(digits), 128))
        blocks = other._blocks(torch.tensor(places).to(digits))
        variances = torch.cat([other._variance(cross, self._prior_variance) for cross in blocks])
        return self.scale * max(float(other._eigenvalues[0] / n - 1), 0), float(variances.mean())

    def sobol_indices(self) -> tuple[Tensor, Tensor]:
        """First-order and total indices (2, d), and the half-widths of their 95% intervals.

        The prior takes a function's Walsh coefficients for independent, which makes its own
        intervals too narrow. They are widened by twice as far as the indices of half nets stray.
        """
        (indices, widths), targets = self._indices(), fwht(self.coefficients)
        rows = subnet(self.digits, self.spectrum, len(targets) // 2)
        halves = (
            dataclasses.replace(self, digits=self.digits[:, part], coefficients=fwht(targets[part]))
            for part in (rows, rows ^ 1)
        )
        strayed = torch.maximum(*((half._indices()[0] - indices).abs() for half in halves))
        return indices, widths + 2 * strayed

    def _indices(self) -> tuple[Tensor, Tensor]:
        """An index is a ratio of sums of squared Walsh coefficients, with closed-form means.

        Its half-width is the delta method's, plus the amount by which the coefficients that the
        net cannot resolve have moved it, plus rounding.
        """
        # Sums of squared coefficients resolve only half as many decades as the eigenvalues do.
        largest = self.spectrum.power(2).column(self.digits[:, :1])[0]
        nugget = 1e-6 * (len(self.coefficients) ** 0.5 * largest) ** 0.5
        d, precisions = len(self.digits), self._precisions / (1 + nugget * self._precisions)
        squares = (self.coefficients * precisions).square()
        kernels = [self.spectrum.power(k) for k in (1, 2, 3)]

        def sums(columns: list[int]) -> Tensor:
            """For the Walsh functions of these columns: aliased sums of c^2 and c^3, and all c."""
            if not columns:
                return squares.new_zeros(3, len(squares))
            prior = kernels[0].column(self.digits[:, :1], columns).expand_as(squares) - 1
            aliased = (
                fwht(kernel.column(self.digits, columns) - 1) * len(squares) ** 0.5
                for kernel in kernels[1:]
            )
            return torch.stack([*aliased, prior])

        def variances(parts: Tensor) -> tuple[Tensor, Tensor]:
            resolved = squares @ parts[0]
            hidden = (parts[2, 0] - parts[0] @ precisions).clamp_min(0)
            return resolved, resolved + self.scale * hidden

        whole = sums(list(range(d)))
        resolved, total = variances(whole)
        indices, widths = squares.new_zeros(2, 2, d)
        for j in range(d):
            for kind, part in enumerate([sums([j]), whole - sums([k for k in range(d) if k != j])]):
                known, expected = variances(part)
                indices[kind, j] = index = expected / total
                cubes = (1 - 2 * index) * part[1] + index**2 * whole[1]
                spread = squares @ (cubes - (part[0] - index * whole[0]).square() * precisions)
                deviation = 2 * (self.scale * spread.clamp_min(0)).sqrt() / total
                widths[kind, j] = 1.96 * deviation + (index - known / resolved).abs() + 1e-5
        return indices, widths
