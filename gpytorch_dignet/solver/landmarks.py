"""The preconditioner of a solve in weight space.

A few *landmark* rows stand in the place of all (as in FALKON; Rudi, Carratino and Rosasco 2017),
and a diagonal D in the place of what they miss. Coefficients are kept multiplied by ``D^1/2``.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..primitives.hadamard import transform_tables_
from ..primitives.interpolation import scatter
from .covariance import NetCovariance

MAX_LANDMARKS = 4096
#: A coefficient's diagonal entry is scaled up by this, since many nets share each direction.
_OVERLAP = 60
#: The passes grow as the root of the largest eigenvalue that the landmarks miss. This bounds it.
_MAX_MISSED = 400
_PIECE = 1 << 14


def choose_rows(
    sample: NetCovariance, precision: Tensor, count: int, rng: np.random.Generator
) -> tuple[NetCovariance, Tensor]:
    """Draw rows by their precision. Also returns how often each was drawn."""
    shares = precision.double().numpy(force=True)
    counts = torch.tensor(rng.multinomial(count, shares / shares.sum()), device=precision.device)
    rows = counts.nonzero()[:, 0]
    return sample.take(rows), counts[rows].float()


def _inverse_with_ridge(covariance: NetCovariance, ridge: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(len(ridge), len(ridge), device=ridge.device)
    lower = torch.diag(ridge.double())
    for i, j in zip(rows.split(8 * _PIECE), columns.split(8 * _PIECE), strict=True):
        lower[i, j] += covariance.entries(i, j)
    lower.diagonal().mul_(1 + 1e-7)
    return torch.cholesky_inverse(torch.linalg.cholesky(lower))


def _softened(spectrum: Tensor, total: float, missed: float) -> Tensor:
    """Compress the eigenvalues from 1 to ``missed`` into the allowed range, by a power.

    The rows still outweigh the prior wherever they did, so this costs less than more noise would.
    A coefficient's eigenvalue is taken as a few times its variance times the ``total`` precision.
    """
    if missed <= _MAX_MISSED:
        return spectrum
    return spectrum * (3 * total * spectrum).clamp(1, missed) ** (math.log(_MAX_MISSED, missed) - 1)


class Landmarks:
    """For the prior on a ``sample``, and the total ``precision`` that each of its rows stands for.

    Attributes:
        is_exact: false where the noise is so small that a solve would take many hundreds of
            passes. The solve then has a softened prior, but draws still come from the true one,
            so they show the error of the mean that it finds.
        scale: what turns coefficients into Walsh coefficients, (points of all nets, 1).
        prior_precision, prior_std: of the coefficients, in the solve and in truth.
    """

    def __init__(
        self, sample: NetCovariance, precision: Tensor, num_rows: int, rng: np.random.Generator
    ) -> None:
        total, count = float(precision.double().sum()), min(int(2.5 * num_rows**0.5), MAX_LANDMARKS)
        while True:
            rows, counts = choose_rows(sample, precision, count, rng)
            ridge, few = count / total / counts, torch.arange(0, len(counts), 3).to(counts.device)
            unexplained = 1 / _inverse_with_ridge(rows.take(few), ridge[few]).diagonal()
            missed = float(unexplained.mean()) * total / count
            if missed <= _MAX_MISSED or count == MAX_LANDMARKS:
                break
            count = min(2 * count, MAX_LANDMARKS)
        self.is_exact, spectrum = missed <= _MAX_MISSED, sample.spectrum.float().unsqueeze(1)
        softened = _softened(spectrum, total, missed)
        diagonal = 1 + 1 / (1 / (_OVERLAP * total * softened) + 1 / min(missed, _MAX_MISSED))
        self.scale, self.prior_precision = (softened / diagonal).sqrt(), 1 / diagonal
        self.prior_std = (diagonal * (spectrum / softened).nan_to_num(1)).sqrt()
        self._scale = self.scale.double()
        self._rows = NetCovariance(sample.layout, rows.points, self._scale[:, 0] ** 2)
        self._inverse = _inverse_with_ridge(self._rows, ridge)

    def precondition(self, residual: Tensor, work: Tensor) -> Tensor:
        """Return the result in the last of three tables of ``work``.

        This needs float64, since the smoothest directions may cancel to a ten-millionth.
        """
        layout, wide = self._rows.layout, work[:2].flatten().view(torch.float64).view_as(residual)
        tables = transform_tables_(wide.copy_(residual).mul_(self._scale), layout.starts)
        values = self._inverse @ self._rows.evaluate(tables)
        transform_tables_(scatter(layout, self._rows.points, values, wide.zero_()), layout.starts)
        pieces = (tensor.split(_PIECE) for tensor in (residual, wide, self._scale, work[2]))
        for whole, explained, scale, out in zip(*pieces, strict=True):
            out.copy_(whole.double().addcmul_(explained, scale, value=-1))
        return work[2]
