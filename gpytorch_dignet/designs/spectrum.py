"""The learned kernel as a function of its hyperparameters, and fitting them on a net."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.optimize
import threadpoolctl
import torch
from torch import Tensor

from ..nets import walsh
from ..nets.boxes import span
from ..nets.spectrum import reverse_digits
from ..primitives import series
from ..primitives.hadamard import fwht
from .losses import profiled

#: The start and bounds of the logs of each column's weight, decay, smoothness and coupling.
_START = (-0.5, 0.7, 0.0, -0.5)
_LIMITS = ((-25.0, 8.0), (0.0, 1.4), (-5.0, 1.4), (-6.0, 3.0))
_NOISE_LIMITS = (-35, 12)
_MAX_SCALE = 10.0
#: A larger net lends this many of its points to the spectrum, and all to the scale and the noise.
_SUBNET_SIZE, _SUBNET_TRIALS = 1 << 13, 8
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


@dataclass(frozen=True)
class Spectrum:
    """The logs of each column's weight, decay, smoothness and coupling, (4, d)."""

    logs: Tensor

    def power(self, exponent: int) -> Spectrum:
        """The kernel whose Walsh coefficients are these to a power."""
        weight, p, q, h = self.logs
        more = math.log(exponent)
        weight = exponent * weight - (exponent - 1) * math.log(2)
        return Spectrum(torch.stack([weight, p + more, q + more, exponent * h]))

    @cached_property
    def tables(self) -> Tensor:
        return walsh.learned_tables(*self.logs.exp())

    def coefficients(self, j: int, digits: int) -> Tensor:
        """Column j's leading coefficients, in the order of the transform of its boxes."""
        p, q, h = self.logs[1:, j].exp()
        logs = self.logs[0, j] + walsh.learned_log_coefficients(p, q, h, digits)
        order = reverse_digits(np.arange(1 << digits), digits)
        return torch.nn.functional.pad(logs, (1, 0)).exp()[order]

    def column(self, digits: Tensor, columns: list[int] | slice = slice(None)) -> Tensor:
        """The first column of the Gram matrix on a net, from the factors of these ``columns``."""
        return series.products(digits[columns, :1], digits[columns], self.tables[columns])[0]


def eigenvalues(column: Tensor) -> Tensor:
    """Those of a dyadic matrix, raised by as much as rounding could have lowered them."""
    size = len(column)
    return (fwht(column) * size**0.5).clamp_min(0) + 1e-15 * size**0.5 * column[0]


def subnet(digits: Tensor, spectrum: Spectrum, size: int) -> Tensor:
    """Of a few random subgroups of the net's points, of this size, the one that integrates best."""
    rng, n = np.random.default_rng(0), digits.shape[1]
    if n <= size:
        return torch.arange(n)
    leading = n // size << np.arange(size.bit_length() - 1)
    trials = [
        span(leading + rng.integers(n // size, size=len(leading))) for _ in range(_SUBNET_TRIALS)
    ]
    return torch.from_numpy(
        min(trials, key=lambda rows: float(spectrum.column(digits[:, rows]).sum()))
    )


def fit_spectrum(
    digits: Tensor, targets: Tensor, known: float, loss: str, report: Callable[[], object]
) -> tuple[Spectrum, float, float, int]:
    """Return the spectrum, its scale, the noise variance and the number of steps.

    The ``targets`` are standardised and in the net's order, and ``known`` is a least noise.
    """
    start = targets.new_tensor(_START).unsqueeze(1).repeat(1, len(digits))
    rows = subnet(digits, Spectrum(start), _SUBNET_SIZE)
    points, coefficients = digits[:, rows], fwht(targets[rows])[1:] + 1e-14

    def evaluate(signal: Tensor, coefficients: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        value, scale = profiled(loss, signal + log_ratio.exp(), coefficients)
        # A large scale with small weights is nearly the same kernel, but loses digits.
        value = value + (scale / _MAX_SCALE).log().relu() ** 2
        if known:
            value = value + 10 * (math.log(known) - scale.log() - log_ratio).relu() ** 2
        return value, scale

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        vector = targets.new_tensor(values).requires_grad_()
        logs = vector[:-1].view_as(start)
        signal = eigenvalues(Spectrum(logs).column(points))[1:]
        value = evaluate(signal, coefficients, vector[-1])[0]
        value = value + (logs - start).square().sum() / (9 * len(rows))
        report()
        return value.item(), torch.autograd.grad(value, vector)[0].numpy(force=True)

    # Most coefficients are fine ones, so their median shows the noise, if there is any.
    noise = max(known, 2 * float(coefficients.square().median()), 1e-12)
    guess = [*start.flatten().tolist(), math.log(noise)]
    bounds = [*np.repeat(_LIMITS, len(digits), axis=0), _NOISE_LIMITS]
    with _thread_pools().limit(limits=1, user_api="blas"):  # SciPy's threads would fight torch's
        found = scipy.optimize.minimize(
            objective, guess, jac=True, bounds=bounds, options={"maxfun": 100, "ftol": 1e-3}
        )
    spectrum, log_ratio = Spectrum(targets.new_tensor(found.x[:-1]).view_as(start)), found.x[-1]
    whole = eigenvalues(spectrum.column(digits))[1:], fwht(targets)[1:] + 1e-14
    if len(rows) < len(targets):
        sample = [part[:: len(targets) // (4 * len(rows)) | 1] for part in whole]
        log_ratio = scipy.optimize.minimize_scalar(
            lambda ratio: evaluate(sample[0], sample[1], targets.new_tensor(ratio))[0].item(),
            bounds=(max(log_ratio - 10, _NOISE_LIMITS[0]), log_ratio + 1),
            options={"xatol": 0.02},
        ).x
    # Cross-validation says little about the scale, so the likelihood always sets it.
    scale = float(profiled("marginal", whole[0] + math.exp(log_ratio), whole[1])[1])
    return spectrum, scale, max(scale * math.exp(log_ratio), known), found.nit
