"""The three links from latent values to class probabilities, as plain tensor functions.

Latent values are (n, L), with L = 1 for a binary link and one per class for the softmax.
Targets are (n, C) counts, so a row may carry a weight or stand for several merged rows.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy.stats import kstwobign, norm, qmc
from torch import Tensor

from .. import limits

_NUM_POINTS = 256
#: Elements of the largest temporary when averaging over latent values.
_CHUNK = 1 << 21


def as_labels(labels: Tensor) -> Tensor:
    """Check that labels count from 0, and return them as integers. Signs become 0 and 1."""
    if labels.ndim != 1:
        raise ValueError("Give one label per row. For one-hot rows, pass labels.argmax(-1).")
    values = labels.unique().tolist()
    if values == [-1, 1]:
        return (labels > 0).long()
    if len(values) < 2:
        raise ValueError(
            "Classification needs at least two classes, but the labels have one class."
        )
    if values != list(range(len(values))) or len(values) > limits.MAX_CLASSES:
        raise ValueError(
            f"Labels must be 0 to C - 1 with each present and C at most {limits.MAX_CLASSES}, but "
            f"start with {values[:5]}. Use labels.unique(return_inverse=True)[1], or "
            "DigitalNetGPClassifier, which takes any labels."
        )
    return labels.long()


class Link(ABC):
    @abstractmethod
    def log_probabilities(self, latent: Tensor) -> Tensor:
        """Map (..., L) to (..., C)."""

    @abstractmethod
    def derivatives(self, latent: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The log-likelihood's gradient, and the diagonal of its negated Hessian, (..., n, L)."""

    @abstractmethod
    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Class probabilities (n, C), averaged over independent normal latent values."""

    @abstractmethod
    def from_shares(self, shares: Tensor) -> Tensor:
        """The latent values (L,) that give these probabilities (C,)."""

    def num_latents(self, num_classes: int) -> int:
        return 1

    def log_likelihood(self, latent: Tensor, counts: Tensor) -> Tensor:
        return (counts * self.log_probabilities(latent)).sum()

    def curvature_root(self, latent: Tensor, counts: Tensor) -> Tensor:
        """S with ``S S^T`` the negated Hessian of each row, (n, L, L)."""
        return self.derivatives(latent, counts)[1].clamp_min(1e-30).sqrt().unsqueeze(-1)

    def divide_by_root(self, latent: Tensor, counts: Tensor, slope: Tensor) -> Tensor:
        """Return u with ``S u = slope``."""
        return slope / self.curvature_root(latent, counts).squeeze(-1)

    def expected_derivatives(
        self, mean: Tensor, variance: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """:meth:`derivatives`, averaged over independent normal latent values."""
        nodes, weights = (part.to(mean) for part in _quadrature(mean.shape[-1], 32))
        size, parts = max(1, _CHUNK // nodes.numel()), []
        for m, v, c in zip(mean.split(size), variance.split(size), counts.split(size), strict=True):
            both = self.derivatives(m + v.sqrt() * nodes.unsqueeze(1), c)
            parts.append(torch.stack([torch.tensordot(weights, part, 1) for part in both]))
        gradient, curvature = torch.cat(parts, dim=1)
        return gradient, curvature


@functools.cache
def _quadrature(num_latents: int, count: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a standard normal: evenly spaced, or antithetic Sobol' points."""
    if num_latents == 1:
        nodes = np.linspace(-1, 1, count)[:, None] * min(math.sqrt(count) * 0.9, 8)
        weights = norm.pdf(nodes[:, 0])
    else:
        half = norm.ppf(qmc.Sobol(num_latents, rng=0).random(count // 2))
        nodes, weights = np.vstack([half, -half]) / np.sqrt(np.mean(half**2, 0)), np.ones(count)
    return torch.tensor(nodes), torch.tensor(weights / weights.sum())


class Logistic(Link):
    def from_shares(self, shares: Tensor) -> Tensor:
        return shares.log().diff()

    def log_probabilities(self, latent: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(torch.cat([-latent, latent], dim=-1))

    def derivatives(self, latent: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        yes, no = latent.sigmoid(), (-latent).sigmoid()
        return counts[:, 1:] * no - counts[:, :1] * yes, counts.sum(1, keepdim=True) * yes * no

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        # A mixture of normal distribution functions matches the logistic one closely, and
        # each has an exact average, however large the variance.
        weights, slopes = (mean.new_tensor(values) for values in _logistic_mixture())
        scaled = slopes * mean / (1 + slopes**2 * variance).sqrt()
        return torch.stack([torch.special.ndtr(sign * scaled) @ weights for sign in (-1, 1)], -1)


@functools.cache
def _logistic_mixture() -> tuple[list[float], list[float]]:
    """A logistic variable is a normal one whose scale is twice a Kolmogorov variable."""
    scales = np.geomspace(0.2, 6, 24)
    weights = kstwobign.pdf(scales) * scales
    return (weights / weights.sum()).tolist(), (0.5 / scales).tolist()


class Probit(Link):
    def from_shares(self, shares: Tensor) -> Tensor:
        return torch.special.ndtri(shares[1:])

    def log_probabilities(self, latent: Tensor) -> Tensor:
        return torch.special.log_ndtr(torch.cat([-latent, latent], dim=-1))

    def derivatives(self, latent: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        signed = torch.cat([-latent, latent], dim=-1)
        ratio = (-(signed**2) / 2 - torch.special.log_ndtr(signed)).exp() / math.sqrt(2 * math.pi)
        gradient = (counts * ratio).diff(dim=-1)
        return gradient, (counts * ratio * (ratio + signed)).sum(-1, keepdim=True)

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_probabilities(mean / (1 + variance).sqrt()).exp()


class Softmax(Link):
    def from_shares(self, shares: Tensor) -> Tensor:
        return shares.log() - shares.log().mean()

    def divide_by_root(self, latent: Tensor, counts: Tensor, slope: Tensor) -> Tensor:
        # S is singular, but every slope sums to zero over the classes and so lies in its range.
        return slope / (counts.sum(1, keepdim=True) * latent.softmax(-1)).clamp_min(1e-30).sqrt()

    def num_latents(self, num_classes: int) -> int:
        return num_classes

    def log_probabilities(self, latent: Tensor) -> Tensor:
        return latent.log_softmax(-1)

    def derivatives(self, latent: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        shares = latent.softmax(-1)
        expected = counts.sum(1, keepdim=True) * shares
        return counts - expected, expected * (1 - shares)

    def curvature_root(self, latent: Tensor, counts: Tensor) -> Tensor:
        roots = (latent.log_softmax(-1) / 2).exp()
        root = torch.diag_embed(roots) - roots.square().unsqueeze(-1) * roots.unsqueeze(-2)
        return root * counts.sum(1).sqrt()[:, None, None]

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        """``variance`` may also be each row's covariance over the classes, (n, C, C)."""
        nodes, parts = _quadrature(mean.shape[-1], _NUM_POINTS)[0].to(mean), []
        size = max(1, _CHUNK // nodes.numel())
        for m, v in zip(mean.split(size), variance.split(size), strict=True):
            if v.ndim == 3:
                values, vectors = torch.linalg.eigh(v)
                spread = nodes @ (vectors * values.clamp_min(0).sqrt().unsqueeze(1) @ vectors.mT)
            else:
                spread = nodes * v.sqrt().unsqueeze(1)
            parts.append((m.unsqueeze(1) + spread).softmax(-1).mean(1))
        return torch.cat(parts)


def get_link(name: str | None, num_classes: int) -> Link:
    """By default, the logistic link for two classes and the softmax for more."""
    links = {"logistic": Logistic, "probit": Probit, "softmax": Softmax}
    name = name or ("logistic" if num_classes == 2 else "softmax")
    if name not in links:
        raise ValueError(f"link must be one of {list(links)}, not {name!r}.")
    if name != "softmax" and num_classes != 2:
        raise ValueError(f"The {name} link is for two classes, not {num_classes}. Use 'softmax'.")
    return links[name]()  # type: ignore[abstract]
