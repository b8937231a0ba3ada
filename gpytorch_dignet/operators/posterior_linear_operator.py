from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import MatmulLinearOperator, RootLinearOperator
from torch import Tensor

from .. import limits
from ..primitives.interpolation import LANES
from ..solver.covariance import Covariance
from ..solver.posterior import Posterior
from .structure import as_covariance


class PosteriorLinearOperator(LinearOperator):
    """The posterior covariance of test rows. Nothing is computed until it is asked for.

    Args:
        prior: the structured prior covariance of those rows, (..., n, n).
        owners: for each member of the batch, the number of its posterior, (..., 1, 1).
        posteriors: one for each member of the training batch.
    """

    def __init__(
        self, prior: LinearOperator, owners: Tensor, posteriors: Sequence[Posterior]
    ) -> None:
        super().__init__(prior, owners, posteriors=posteriors)
        self.prior, self.owners, self.posteriors = prior, owners, posteriors
        self._is_exact = posteriors[0].is_exact

    def _each(self, function: Callable[[Posterior, Covariance], Tensor]) -> Tensor:
        """Call ``function`` once per posterior, on all its rows; it returns (rows, t)."""
        owners, everyone = self.owners.flatten(), list(np.ndindex(*self.batch_shape))
        groups = [(owners == k).nonzero().flatten().tolist() for k in range(len(self.posteriors))]
        parts = [
            function(posterior, as_covariance(self.prior, [everyone[i] for i in group]))
            for posterior, group in zip(self.posteriors, groups, strict=True)
            if group
        ]
        values = torch.cat(parts).unflatten(0, (len(owners), self.shape[-1]))
        if len(parts) > 1:
            values = values[owners.argsort(stable=True).argsort()]
        return values.view(self.batch_shape + values.shape[1:])

    def mean(self) -> Tensor:
        """The posterior mean less the prior mean, in float64."""
        return self._each(lambda posterior, rows: rows.evaluate(posterior.mean)).squeeze(-1)

    @cached_property
    def _root(self) -> Tensor:
        return self._each(lambda p, rows: torch.cat([rows.evaluate(w) for w in p.roots()], dim=1))

    def _combine(self, low_rank: Tensor, of_prior: Callable[[LinearOperator], Tensor]) -> Tensor:
        total = of_prior(self.prior.double()) - low_rank if self._is_exact else low_rank
        return total.to(self.dtype)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        owners = self.owners.expand(*batch_shape, 1, 1)
        return type(self)(self.prior._expand_batch(batch_shape), owners, self.posteriors)

    def _set_requires_grad(self, val: bool) -> None:
        self.prior._set_requires_grad(val)

    def _matmul(self, rhs: Tensor) -> Tensor:
        root = self._root
        low_rank = root @ (root.mT @ rhs.to(root.dtype))
        return self._combine(low_rank, lambda prior: prior._matmul(rhs.double()))

    def _diagonal(self) -> Tensor:
        squares = self._each(lambda posterior, rows: posterior.root_squares(rows).unsqueeze(1))
        return self._combine(squares.squeeze(-1), lambda prior: prior._diagonal()).clamp_min(0)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        left, right = (self._root[(*batch_indices, index)] for index in (row_index, col_index))
        indices = row_index, col_index, *batch_indices
        return self._combine((left * right).sum(-1), lambda prior: prior._get_indices(*indices))

    def diagonal_blocks(self, size: int) -> Tensor:
        """The covariance within each run of ``size`` rows, (n / size, size, size), unbatched."""
        root = self._root.unflatten(0, (-1, size))
        rows = torch.arange(self.shape[-1], device=self.device).view(-1, size, 1)
        return self._combine(root @ root.mT, lambda prior: prior[rows, rows.mT])

    def to_dense(self) -> Tensor:
        remedy = "Ask for the variances or for samples, or for fewer rows."
        limits.require_memory(16 * self.shape.numel(), "A dense posterior covariance", remedy)
        return self._combine(self._root @ self._root.mT, lambda prior: prior.to_dense())

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        size = self.shape[-1]
        if self._is_exact or size <= self._root.shape[-1] // 2:
            return super().root_decomposition(method or "cholesky")
        root = self._root.to(self.dtype)
        if size < root.shape[-1]:
            return RootLinearOperator(torch.linalg.qr(root.mT).R.mT)
        # Base samples come with one number per row, so the root must look square.
        return RootLinearOperator(
            MatmulLinearOperator(root, torch.eye(root.shape[-1], size).to(root))
        )

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        if self.shape[-1] <= 4 * LANES or len(self.owners.flatten()) > len(self.posteriors):
            return super().zero_mean_mvn_samples(num_samples)
        counts = [min(LANES, num_samples - done) for done in range(0, num_samples, LANES)]
        draws = self._each(lambda p, rows: torch.cat([rows.evaluate(p.draw(c)) for c in counts], 1))
        return draws.movedim(-1, 0).to(self.dtype).contiguous()
