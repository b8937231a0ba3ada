"""Covariances in the form that the solver needs: ``K = F S F^T``, with weights ``w ~ N(0, S)``.

A function is ``F w``. Its weights do not depend on the rows, so the same weights evaluate on the
covariance of any other rows. For the nets, F is W, S is K_UU and the weights are tables.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..primitives import interpolation
from ..primitives.hadamard import transform_tables, transform_tables_
from ..primitives.interpolation import LANES, pad_to_lanes
from ..primitives.layout import Layout


def by_blocks(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Apply a function of lane-padded matrices to any number of columns."""
    parts = [function(pad_to_lanes(v))[:, : v.shape[1]] for v in values.split(LANES, dim=1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Covariance(ABC):
    """The prior covariance of n rows. Matrices hold one vector per column, and set the dtype."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @property
    @abstractmethod
    def num_weights(self) -> int:
        """The number of columns of F."""

    @abstractmethod
    def evaluate(self, weights: Tensor) -> Tensor:
        """Return ``F @ weights``, differentiably in the rows."""

    @abstractmethod
    def lift(self, values: Tensor) -> Tensor:
        """Return the weights ``S F^T values``."""

    @abstractmethod
    def colour_(self, white: Tensor) -> Tensor:
        """Turn standard normal numbers, which may be overwritten, into weights from the prior."""

    def matmul(self, values: Tensor) -> Tensor:
        return by_blocks(lambda block: self.evaluate(self.lift(block)), values)

    def nets(self) -> list[NetCovariance]:
        """The nets within, if this covariance has :meth:`take` and :meth:`entries`."""
        return []

    def take(self, rows: Tensor) -> Covariance:
        """The covariance of some of the rows."""
        raise NotImplementedError

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Paired entries, in float64."""
        raise NotImplementedError


@dataclass(eq=False)
class NetCovariance(Covariance):
    """``W K_UU W^T`` with ``K_UU = H diag(spectrum) H`` in each net."""

    layout: Layout
    points: Tensor
    spectrum: Tensor

    def __len__(self) -> int:
        return self.points.shape[1]

    @property
    def num_weights(self) -> int:
        return self.layout.size

    @functools.cached_property
    def first_column(self) -> Tensor:
        """K_UU's first column in each net, in float64."""
        return transform_tables(self.spectrum.double().unsqueeze(1), self.layout.starts).squeeze(1)

    def nets(self) -> list[NetCovariance]:
        return [self]

    def take(self, rows: Tensor) -> NetCovariance:
        return NetCovariance(self.layout, self.points[:, rows].contiguous(), self.spectrum)

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        left, right = self.points[:, rows], self.points[:, columns]
        return interpolation.entries(self.layout, left, right, self.first_column)

    def evaluate(self, weights: Tensor) -> Tensor:
        return interpolation.gather(self.layout, self.points, weights)

    def _walsh(self, nets: Layout, block: Tensor) -> Tensor:
        return transform_tables_(interpolation.scatter(nets, self.points, block), nets.starts)

    def _lift(self, rows: slice, nets: Layout, block: Tensor) -> Tensor:
        scale = self.spectrum.detach()[rows, None].to(block.dtype)
        return transform_tables_(self._walsh(nets, block).mul_(scale), nets.starts)

    def lift(self, values: Tensor) -> Tensor:
        return by_blocks(lambda block: self._lift(slice(None), self.layout, block), values)

    def colour_(self, white: Tensor) -> Tensor:
        scale, starts = self.spectrum.sqrt().unsqueeze(1).to(white.dtype), self.layout.starts
        if scale.requires_grad or white.requires_grad:
            return by_blocks(lambda block: transform_tables(block * scale, starts), white)
        return by_blocks(lambda block: transform_tables_(block.mul_(scale), starts), white)

    def matmul(self, values: Tensor, left: NetCovariance | None = None) -> Tensor:
        """Multiply by the covariance between the rows of ``left`` (by default, these) and these."""
        points = (self if left is None else left).points

        def product(block: Tensor) -> Tensor:
            out = block.new_zeros(points.shape[1], block.shape[1])
            for rows, nets in self.layout.groups(block):
                interpolation.gather_(nets, points, self._lift(rows, nets, block), out)
            return out

        return by_blocks(product, values)

    def bilinear(self, u: Tensor, v: Tensor, left: NetCovariance | None = None) -> Tensor:
        """Return ``sum(u * matmul(v, left))``, differentiably in the spectrum and the points."""
        left = self if left is None else left
        energy, moved = torch.zeros_like(self.spectrum), self.spectrum.new_zeros(())
        for a, b in zip(u.detach().split(LANES, 1), v.detach().split(LANES, 1), strict=True):
            a, b = pad_to_lanes(a), pad_to_lanes(b)
            for rows, nets in self.layout.groups(a) if self.spectrum.requires_grad else ():
                energy[rows] += left._walsh(nets, a).mul_(self._walsh(nets, b)).sum(1)
            for near, ours, far, theirs in (left, a, self, b), (self, b, left, a):
                if near.points.requires_grad:
                    tables = far.lift(theirs)
                    slope = interpolation.point_gradient(self.layout, near.points, tables, ours)
                    moved = moved + ((near.points - near.points.detach()) * slope).sum()
        return self.spectrum @ energy + moved

    def energy(self, values: Tensor, signs: Tensor) -> Tensor:
        """The gradient in the spectrum of ``sum_t signs[t] * v_t^T K v_t``."""
        energy = values.new_zeros(self.layout.size)
        for block, part in zip(values.split(LANES, 1), signs.split(LANES), strict=True):
            for rows, nets in self.layout.groups(block):
                squares = self._walsh(nets, pad_to_lanes(block)).square_()
                energy[rows].addmv_(squares[:, : len(part)], part)
        return energy
