"""The preconditioner ``P = L L^T + (B B^T)^-1`` of ``A = K + diag(noise)``.

L is a randomised Nystrom sketch of K, which takes the smooth directions. B whitens what is left:
by the noise alone where that is enough, and otherwise by each row's nearest neighbours.
"""

from __future__ import annotations

import functools
from functools import cached_property

import torch
from torch import Tensor

from ..primitives.interpolation import LANES
from .covariance import Covariance
from .neighbours import find_neighbours
from .whitener import DiagonalWhitener, SparseWhitener

_CHUNK = 4096
#: The most entries in the sketch of a strong preconditioner.
_STRONG_BASIS = 1 << 26
#: In float32, dividing a direction by more than this could leave it negative.
_MAX_GAIN = 3e6
#: Nets whose entries take at most this many look-ups are cheap: few columns, and smooth spectra.
_CHEAP_ENTRY = 600
#: Neighbours repay their cost once the sketch leaves eigenvalues this many times the noise.
_CHEAP_THRESHOLD, _DEAR_THRESHOLD = 10, 150


def has_cheap_entries(covariance: Covariance) -> bool:
    return 0 < sum((nets.layout.num_corners**2).sum() for nets in covariance.nets()) <= _CHEAP_ENTRY


class Preconditioner:
    """Applies ``P^-1 = B (I + U diag(gains) U^T)^-1 B^T`` to rows in the given ``order``.

    A ``strong`` one costs several times as much to build, and has the same order.
    """

    def __init__(self, covariance: Covariance, noise: Tensor, strong: bool = False) -> None:
        nets, self._is_strong = covariance.nets(), strong
        self.is_cheap = has_cheap_entries(covariance)
        self.order: Tensor | None = None
        self.whitener: DiagonalWhitener | SparseWhitener = DiagonalWhitener(noise)
        rank = 64 if self.is_cheap else 128
        rank = min(max(min(_STRONG_BASIS // len(noise), 512) * strong, rank), len(noise))
        self._basis, self._gains = _sketch(covariance, self.whitener, noise, rank)
        left = self._gains[0] if len(self._gains) == rank else 0
        if strong or (nets and left > (_CHEAP_THRESHOLD if self.is_cheap else _DEAR_THRESHOLD)):
            neighbours = find_neighbours(nets, 25 if strong else 10)
            self.order = torch.from_numpy(neighbours.order).to(noise.device)
            noise = noise[self.order]
            # Falling just short of the sketch keeps the remainder positive definite.
            low_rank = self._basis[self.order].mul_(0.999 * self._gains.sqrt().float())
            low_rank *= noise.sqrt().float().unsqueeze(1)
            self.whitener = SparseWhitener(
                covariance.take(self.order), low_rank, noise, neighbours.sets
            )
            self._basis, self._gains = _orthogonalise(self.whitener.t_matmul(low_rank))
        self._noise, self._gains = noise, self._gains.clamp_max(_MAX_GAIN)
        self.logdet = self.whitener.logdet + self._gains.log1p().sum()

    @property
    def is_slow(self) -> bool:
        """Whether the system is ill-conditioned in many dimensions, where nothing helps much."""
        return self.order is not None and not self.is_cheap

    @property
    def can_be_stronger(self) -> bool:
        """Smooth functions of few columns with little noise need more neighbours and rank."""
        return self.order is not None and self.is_cheap and not self._is_strong

    def low_rank_power(self, values: Tensor, exponent: float = -1) -> Tensor:
        """Multiply by a power of ``I + U diag(gains) U^T``."""
        basis = self._basis if values.dtype == torch.float32 else self._wide_basis
        change = ((1 + self._gains) ** exponent - 1).to(values)
        # With four columns, MKL takes several times as long over ``basis.T @ values``.
        return torch.addmm(values, basis, (values.T @ basis * change).T.contiguous())

    @cached_property
    def _wide_basis(self) -> Tensor:
        return self._basis.double()

    def __call__(self, values: Tensor) -> Tensor:
        return self.whitener.matmul(self.low_rank_power(self.whitener.t_matmul(values)))

    @cached_property
    def leverage(self) -> float:
        """Roughly, the posterior variance at the rows as a share of the noise variance."""
        generator = torch.Generator(self._noise.device).manual_seed(2)
        root = self._noise.sqrt().float().unsqueeze(1)
        probes = root * root.new_empty(len(root), 4).normal_(generator=generator).sign_()
        local = 1 - float(self.whitener.t_matmul(probes).square().mean())
        smooth = float((self._gains / (1 + self._gains)).sum()) / len(root)
        return max(local, smooth, 1e-3 / len(root))


def _sketch(
    covariance: Covariance, whitener: DiagonalWhitener | SparseWhitener, like: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors and rising eigenvalues of a Nystrom sketch of ``B^T K B``."""
    generator = torch.Generator(like.device).manual_seed(0)
    sketch = like.new_empty(len(like), rank, dtype=torch.float32).normal_(generator=generator)
    image = torch.empty_like(sketch)
    for part, out in zip(sketch.split(LANES, 1), image.split(LANES, 1), strict=True):
        out.copy_(whitener.t_matmul(covariance.matmul(whitener.matmul(part))))
    core = _gram(sketch, image)
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    # Damp what rounding has left of the directions in which the sketch is singular.
    floor = 1e-7 * values.abs().max() + 1e-100
    return _orthogonalise(image, vectors * (values.clamp_min(0) / (values**2 + floor**2)).sqrt())


def _orthogonalise(features: Tensor, mix: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Write ``G G^T``, where ``G = features @ mix``, as ``U diag(gains) U^T``."""
    gram = _gram(features, features)
    mix = torch.eye(len(gram)).to(gram) if mix is None else mix
    gains, vectors = torch.linalg.eigh(mix.T @ gram @ mix)
    keep = gains > (1e-12 * gains[-1]).clamp_min(0.01)
    mix = mix @ vectors[:, keep] * gains[keep].rsqrt()
    basis = torch.cat([(part.double() @ mix).float() for part in features.split(_CHUNK)])
    return basis, gains[keep]


def _gram(left: Tensor, right: Tensor) -> Tensor:
    chunks = zip(left.split(_CHUNK), right.split(_CHUNK), strict=True)
    return functools.reduce(torch.add, (u.double().T @ v.double() for u, v in chunks))
