"""A sparse inverse Cholesky factor (Vecchia's approximation), built from entries of the kernel."""

from __future__ import annotations

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .covariance import Covariance
from .neighbours import distinct_pairs

#: Sets that are factorised together: enough to fill vector loops, few enough to stay in cache.
_CHUNK = 4096


class DiagonalWhitener:
    """``B = diag(noise)^-1/2``."""

    def __init__(self, noise: Tensor) -> None:
        self.logdet, self._scale = noise.log().sum(), noise.rsqrt().float().unsqueeze(1)

    def matmul(self, values: Tensor) -> Tensor:
        return values * self._scale

    t_matmul = matmul


class SparseWhitener:
    """B with ``B B^T`` near the inverse of ``K - low_rank low_rank^T + diag(noise)``.

    Row i of ``B^T`` subtracts what i's neighbours predict of it, and scales to unit variance.
    """

    def __init__(
        self, covariance: Covariance, low_rank: Tensor, noise: Tensor, sets: np.ndarray
    ) -> None:
        chunks = np.array_split(sets, range(_CHUNK, len(sets), _CHUNK))
        weights = torch.cat([_regress(covariance, low_rank, noise, chunk) for chunk in chunks])
        self.logdet = -2 * weights[:, -1].double().log().sum()
        offsets = np.arange(0, sets.size + 1, sets.shape[1], dtype=sets.dtype)
        rows = scipy.sparse.csr_array((weights.numpy(force=True).ravel(), sets.ravel(), offsets))
        self._rows, self._columns = (
            [torch.from_numpy(array).to(noise.device) for array in (m.indices, m.indptr, m.data)]
            for m in (rows, rows.tocsc())
        )

    def matmul(self, values: Tensor) -> Tensor:
        return _sparse_matmul(values, *self._columns)

    def t_matmul(self, values: Tensor) -> Tensor:
        return _sparse_matmul(values, *self._rows)


def _sparse_matmul(values: Tensor, index: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(
        index, values.contiguous(), offsets[:-1], mode="sum", per_sample_weights=weights.to(values)
    )


def _regress(covariance: Covariance, low_rank: Tensor, noise: Tensor, sets: np.ndarray) -> Tensor:
    """Return the last row of the inverse Cholesky factor of each set's block.

    The sets lie along the last dimension, so each step of the factorisation is one vector
    operation; LAPACK is several times slower on matrices this small.
    """
    pairs, where = (torch.from_numpy(a).to(noise.device) for a in distinct_pairs(sets))
    members = torch.from_numpy(sets).to(noise.device)
    block = covariance.entries(*pairs).index_select(0, where.flatten()).view(where.shape)
    block.diagonal().mul_(1 + 1e-6)  # outweighs the rounding of the float32 product below
    features = torch.nn.functional.embedding(members, low_rank)
    block -= (features @ features.mT).permute(1, 2, 0)
    real = members[:, -1] != members.T
    real[-1] = True
    if not real.all():
        block *= real * real[:, None]
    floors, size = noise[members.T], len(block)
    for a in range(size):
        column = block[a:, a]
        for b in range(a):
            column.addcmul_(block[a:, b], block[a, b], value=-1)
        column[0].clamp_min_(0).add_(floors[a])
        column.mul_(column[0].rsqrt())
    weights = block.new_zeros(size, len(sets))
    weights[-1] = 1
    for a in reversed(range(size)):
        weights[a] /= block[a, a]
        weights[:a].addcmul_(block[a, :a], weights[a], value=-1)
    return weights.T.float()
