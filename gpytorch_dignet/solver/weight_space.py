"""The posterior of very many rows, solved for the nets' Walsh coefficients in passes over them.

With features ``Phi = W H diag(spectrum)^1/2`` and the rows' precisions P, the coefficients solve
``(I + Phi^T P Phi) u = Phi^T P y``. Only tables are kept, so the rows may lie on disk or on other
ranks: each product ends with one sum of a table over the ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..primitives import interpolation, runtime
from ..primitives.hadamard import transform_tables_
from ..primitives.interpolation import LANES
from .cg import ConvergenceError, LanczosCG
from .covariance import NetCovariance
from .ranks import Ranks

#: Rows of a batch. No batch crosses a multiple of this in the numbering of all ranks' rows.
BATCH_ROWS = 1 << 17
_MAX_LANDMARKS, _WATCHED_ROWS, _MAX_CHECKS, _CHECK_EVERY = 4096, 4096, 300, 3
#: The residual is recomputed once its square falls by this much. Sums of smooth values over many
#: rows round worst, and the first residual is the smoothest.
_FLOAT32_REACH, _FIRST_REACH = 1e-3, 0.1
#: A coefficient's diagonal entry is scaled up by this, since many nets share each direction.
_OVERLAP = 60
_PIECE = 1 << 14
#: With this many times the sample's rows, so many steps on the sample precondition each pass.
_NESTING_RATIO, _INNER_STEPS = 12, 16
#: The passes grow as the root of the largest eigenvalue that the landmarks miss. This bounds it.
_MAX_MISSED = 1000


def suits(num_rows: int, freedom: float) -> bool:
    """Whether rows that are in memory, and determine this many parameters, solve quicker here."""
    return num_rows >= 30_000 and freedom <= min(num_rows / 5, 6 * _MAX_LANDMARKS)


class Batch(NamedTuple):
    """Rows from number ``first`` on, with their precisions and precisions times targets."""

    first: int
    points: Tensor
    precision: Tensor
    weighted: Tensor


Batches = Callable[[], Iterable[Batch]]


def held_batches(points: Tensor, precision: Tensor, weighted: Tensor) -> Batches:
    """Rows that are in memory."""
    pieces = (
        tensor.split(BATCH_ROWS, -1) for tensor in (points, precision.float(), weighted.float())
    )
    batches = [
        Batch(number * BATCH_ROWS, *(tensor.contiguous() for tensor in piece))
        for number, piece in enumerate(zip(*pieces, strict=True))
    ]
    return partial(iter, batches)


def _times_precision(batch: Batch, values: Tensor) -> Tensor:
    return values.mul_(batch.precision.unsqueeze(1))


def _inverse_with_ridge(covariance: NetCovariance, ridge: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(len(ridge), len(ridge), device=ridge.device)
    lower = torch.diag(ridge.double())
    for i, j in zip(rows.split(BATCH_ROWS), columns.split(BATCH_ROWS), strict=True):
        lower[i, j] += covariance.entries(i, j)
    lower.diagonal().mul_(1 + 1e-7)
    return torch.cholesky_inverse(torch.linalg.cholesky(lower))


class WeightSpace:
    """Solves for blocks of ``LANES`` columns: posterior draws less the mean, and first the mean.

    The preconditioner puts a few *landmark* rows in the place of all (as FALKON does; Rudi,
    Carratino and Rosasco 2017), and a diagonal D in the place of what they miss. Coefficients are
    kept multiplied by ``D^1/2``.

    Args:
        sample: the prior on a sample of all ranks' rows.
        precision: the total precision of the rows that each of those stands for.
        num_rows: the number of all rows, which sets that of the landmarks.

    Attributes:
        temper: a factor on every precision. It is below one where the noise is so small that the
            solve would take many hundreds of passes, and then the posterior errs on the wide side.
    """

    def __init__(
        self, sample: NetCovariance, precision: Tensor, num_rows: int, seed: int, ranks: Ranks
    ) -> None:
        self._layout, self._seed, self._ranks = sample.layout, seed, ranks
        rng, total = np.random.default_rng(seed), float(precision.double().sum())
        shares = precision.double().numpy(force=True) / total

        def choose(count: int) -> tuple[NetCovariance, Tensor]:
            """Rows drawn by their precision, and how often each was."""
            counts = torch.tensor(rng.multinomial(count, shares), device=precision.device)
            rows = counts.nonzero()[:, 0]
            return sample.take(rows), counts[rows].float()

        self._watched, spectrum = choose(_WATCHED_ROWS), sample.spectrum.float()
        draws = min(int(2.5 * num_rows**0.5), _MAX_LANDMARKS)
        while True:
            landmarks, counts = choose(draws)
            ridge, few = draws / total / counts, torch.arange(0, len(counts), 3).to(counts.device)
            unexplained = 1 / _inverse_with_ridge(landmarks.take(few), ridge[few]).diagonal()
            missed = float(unexplained.mean()) * total / draws
            if missed < _MAX_MISSED / 2.5 or draws == _MAX_LANDMARKS:
                break
            draws = min(2 * draws, _MAX_LANDMARKS)
        self.temper = min(_MAX_MISSED / missed, 1)
        diagonal = 1 + self.temper / (1 / (_OVERLAP * total * spectrum) + 1 / missed)
        self._prior, self._scale = 1 / diagonal.unsqueeze(1), (spectrum / diagonal).sqrt()[:, None]
        self._sample: Batches | None = None
        if num_rows >= _NESTING_RATIO * len(sample):
            self._sample = held_batches(sample.points, precision, precision)
        self._scale64 = self._scale.double()
        self._landmarks = NetCovariance(self._layout, landmarks.points, self._scale64[:, 0] ** 2)
        self._inverse = _inverse_with_ridge(self._landmarks, ridge / self.temper)

    def tables(self, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
        out = runtime.empty(coefficients, *coefficients.shape) if out is None else out
        return transform_tables_(torch.mul(coefficients, self._scale, out=out), self._layout.starts)

    def _gather(self, points: Tensor, tables: Tensor) -> Tensor:
        out = tables.new_zeros(points.shape[1], LANES)
        return interpolation.gather_(self._layout, points, tables, out)

    def _pass(
        self,
        batches: Batches,
        coefficients: Tensor,
        weigh: Callable[[Batch, Tensor], Tensor],
        work: Tensor,
    ) -> Tensor:
        """Return ``Phi^T weigh(Phi @ coefficients)`` in the workspace. Each rank has the sample."""
        tables, sums = self.tables(coefficients, work[0]), work[2].zero_()
        for batch in batches():
            precision, weighted = batch.precision * self.temper, batch.weighted * self.temper
            tempered = batch._replace(precision=precision, weighted=weighted)
            values = weigh(tempered, self._gather(batch.points, tables))
            interpolation.scatter(self._layout, batch.points, values, add_to=sums)
        sums = sums if batches is self._sample else self._ranks.sum_(sums)
        return transform_tables_(sums, self._layout.starts).mul_(self._scale)

    def _precondition(self, residual: Tensor, work: Tensor) -> Tensor:
        """In float64, since all but a ten-millionth of the smoothest directions may cancel."""
        points, starts = self._landmarks.points, self._layout.starts
        wide = work[:2].flatten().view(torch.float64).view_as(residual)
        tables = transform_tables_(wide.copy_(residual).mul_(self._scale64), starts)
        values = self._inverse @ self._gather(points, tables)
        transform_tables_(interpolation.scatter(self._layout, points, values, wide.zero_()), starts)
        pieces = (tensor.split(_PIECE) for tensor in (residual, wide, self._scale64, work[2]))
        for whole, explained, scale, out in zip(*pieces, strict=True):
            out.copy_(whole.double().addcmul_(explained, scale, value=-1))
        return work[2]

    def _normal(self, block: int, stream: int, count: int) -> Tensor:
        """Numbers that do not depend on how the rows are shared among ranks."""
        seed = np.random.SeedSequence([self._seed, block, stream]).generate_state(1)
        generator = torch.Generator(self._scale.device).manual_seed(int(seed[0]))
        white = runtime.empty(self._scale, count, LANES).normal_(generator=generator)
        white[:, 0] *= block > 0
        return white

    def _prior_draws(self, block: int) -> Tensor:
        return self._normal(block, 0, self._layout.size).mul_(self._prior.rsqrt())

    def _residual(self, batches: Batches, block: int, coefficients: Tensor, work: Tensor) -> Tensor:
        """Each draw is the mean for a perturbed prior and perturbed targets of zero."""

        def weigh(batch: Batch, values: Tensor) -> Tensor:
            number, skip = divmod(batch.first, BATCH_ROWS)
            errors = self._normal(block, 1 + number, BATCH_ROWS)[skip : skip + len(values)]
            errors.mul_(batch.precision.sqrt().unsqueeze(1))
            errors[:, 0] += batch.weighted * (block == 0)
            return errors.addcmul_(values, batch.precision.unsqueeze(1), value=-1)

        residual = self._pass(batches, coefficients, weigh, work)
        return residual.addcmul_(self._prior_draws(block).sub_(coefficients), self._prior)

    def solve(
        self,
        batches: Batches,
        block: int,
        tolerances: tuple[float, float],
        start: Tensor | None = None,
        report: Callable[[], object] = lambda: None,
    ) -> Tensor:
        """Return the coefficients of a block. The first column of block 0 is the mean.

        ``tolerances`` bound the root mean square errors of the mean and of the draws at the rows,
        in posterior standard deviations. The error is estimated by how far the last third of the
        passes, or half of the few nested ones, moved the values at some watched rows.
        """
        work, (watched, counts) = (
            runtime.empty(self._scale, 3, self._layout.size, LANES),
            self._watched,
        )

        by_landmarks, nested = partial(self._precondition, work=work), self._sample is not None

        def product(rows: Batches, direction: Tensor) -> Tensor:
            report()
            image = self._pass(rows, direction, _times_precision, work)
            return image.addcmul_(direction, self._prior)

        def precondition(residual: Tensor) -> Tensor:
            if self._sample is None:
                return by_landmarks(residual)
            inner = LanczosCG(partial(product, self._sample), by_landmarks, residual)
            for _ in range(_INNER_STEPS if len(seen) > 1 or start is not None else _CHECK_EVERY):
                inner.step()
            return inner.solution

        def watch(coefficients: Tensor) -> Tensor:
            return self._gather(watched.points, self.tables(coefficients, work[0]))

        limits = self._scale.new_full((LANES,), tolerances[1] ** 2)
        limits[0] = tolerances[block > 0] ** 2
        solution = self._prior_draws(block) if start is None else start
        seen = [watch(solution)]
        while len(seen) <= _MAX_CHECKS:
            residual = self._residual(batches, block, solution, work)
            cg = LanczosCG(partial(product, batches), precondition, residual, nested)
            reach = cg.energy * (
                _FLOAT32_REACH if len(seen) > 1 or start is not None else _FIRST_REACH
            )
            base, spent = seen[-1], 0.0
            while len(seen) <= _MAX_CHECKS and not spent:
                for _ in range(1 if nested else _CHECK_EVERY):
                    cg.step()
                earlier = seen[(len(seen) - 1) // 2 if nested else 2 * len(seen) // 3]
                seen.append(base + watch(cg.solution))
                variance = counts @ seen[-1][:, 1:].square().mean(1)
                open_ = ~(counts @ (seen[-1] - earlier).square() <= limits * variance)
                verdict = torch.stack([open_.any(), (cg.energy < reach).any()])
                unsettled, spent = self._ranks.sum_(verdict.float()).tolist()
                if not unsettled:
                    return cg.solution.add_(solution)
            solution = cg.solution.add_(solution)
            del cg
        raise ConvergenceError(
            "Conjugate gradients did not converge in hundreds of passes. If the targets have no "
            "noise, state a small one with noise=, or fit on fewer rows."
        )
