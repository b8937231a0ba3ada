from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from ..nets import construction
from ..nets.geometry import Geometry
from ..operators.dyadic_linear_operator import DyadicLinearOperator
from ..operators.interpolated_linear_operator import DigitalNetInterpolatedLinearOperator
from ..planning.ladder import plan_ladder
from ..planning.pilot import Pilot, Planner, standardised
from ..planning.table import plan_table
from ..primitives.hadamard import fwht
from . import hooks
from .base import Hyperparameter, check_inputs
from .digital_shift_invariant_kernel import DigitalShiftInvariantKernel
from .net_kernel import NetKernel

Bounds = Sequence[Sequence[float]] | Tensor | np.ndarray


class DigitalNetInterpolationKernel(NetKernel):
    r"""KISS-GP whose inducing points are digital nets.

    .. math:: k(x, z) = \sum_r \omega_r \, w_r(x)^\top K_r \, w_r(z)

    :math:`w_r` interpolates net r, whose Gram matrix :math:`K_r` is diagonalised by the
    Walsh-Hadamard transform, and :math:`\omega` are the ``net_weights``. A product with the
    kernel matrix costs O(n + M log M) for each net. Outside its bounds the kernel fades to an
    independent process, so predictions return to the prior.

    Most users want :meth:`from_data`. The constructor takes one given ``net``, on whose points
    the base kernel is evaluated, or else lays out several nets without looking at data.

    Args:
        base_kernel: a :class:`DigitalShiftInvariantKernel`.
        net: a ``qmcpy.DigitalNetB2``, or the points of a base-2 digital net.
        net_size: the points of the (largest) net, a power of two.
        num_dims: the number of columns, unless ``net``, ``bounds`` or ``ard_num_dims`` tell it.
        bounds: ``(low, high)`` for each column; by default the unit cube.
        num_nets: how many nets to lay out, if no ``net`` is given.
        interpolation: ``"linear"``, continuous and differentiable in x, or ``"nearest"``.
        seed: for the shapes and placements of the nets.
        **kwargs: ``batch_shape`` and ``active_dims``, as for any kernel.

    >>> base = DigitalShiftInvariantKernel(ard_num_dims=2, order="learned")
    >>> kernel = DigitalNetInterpolationKernel(base, bounds=[(-1, 1), (-1, 1)])
    >>> kernel(torch.zeros(5, 2)).shape
    torch.Size([5, 5])
    """

    net_weights = Hyperparameter()

    def __init__(
        self,
        base_kernel: Kernel,
        net: Any = None,
        net_size: int | None = None,
        *,
        num_dims: int | None = None,
        bounds: Bounds | None = None,
        num_nets: int | None = None,
        interpolation: Literal["linear", "nearest"] = "linear",
        seed: int = 0,
        geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        linear = construction.is_linear(interpolation)
        num_dims = num_dims or base_kernel.ard_num_dims
        if geometry is None and net is not None:
            geometry = construction.from_net(net, net_size, bounds, num_dims, linear)
        elif geometry is None:
            geometry = construction.from_bounds(bounds, num_dims, net_size, num_nets, linear, seed)
        super().__init__(base_kernel, geometry, **kwargs)
        count = int(geometry.groups.max()) + 1
        self.add_hyperparameter("net_weights", (*self.batch_shape, count), 1 / geometry.num_nets)
        hooks.install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        hooks.install()

    @classmethod
    def from_data(
        cls,
        train_x: Tensor,
        train_y: Tensor | None = None,
        *,
        bounds: Bounds | None = None,
        layout: Literal["auto", "coordinates", "table"] = "auto",
        interpolation: Literal["linear", "nearest"] = "linear",
        seed: int = 0,
        batch_shape: Sequence[int] = (),
        active_dims: Sequence[int] | Tensor | None = None,
    ) -> DigitalNetInterpolationKernel:
        """Choose the input map, the nets and starting hyperparameters from data in any units.

        Args:
            train_x: the training rows, (n, d).
            train_y: their targets, (n,), (n, tasks) or (batch, n). Integers are class labels if
                they have at most 32 distinct values. With targets, box shapes follow the
                interactions in the data, and a short pilot fit sets the hyperparameters.
            bounds: ``(low, high)`` for each column, where predictions will be wanted; by default
                the range of ``train_x``.
            layout: ``"coordinates"`` lays a ladder of rotated nets over at most three columns,
                and ``"table"`` searches for box shapes. ``"auto"`` takes coordinates where
                there are at most three columns, none of them coarse or heavy-tailed.
            interpolation, seed, batch_shape, active_dims: as for the constructor.
        """
        x = torch.as_tensor(train_x).detach()
        x = x.unsqueeze(-1) if x.ndim == 1 else x
        x = x if active_dims is None else x[..., torch.as_tensor(active_dims)]
        targets, variance = _standardised_targets(train_y, x)
        x = x.flatten(0, -2)
        pilot = cls.plan(x, targets, bounds, layout, interpolation, seed).kernel
        kernel = cls._learned(pilot.geometry, torch.Size(batch_shape), active_dims).to(x.device)
        for parameter, start in zip(kernel.parameters(), pilot.parameters(), strict=True):
            parameter.data.copy_(start)
        kernel.raw_net_weights.data += math.log(variance)
        return kernel.to(x.dtype) if x.is_floating_point() else kernel

    @classmethod
    def plan(
        cls,
        x: Tensor,
        targets: Tensor | None,
        bounds: Any,
        layout: str,
        interpolation: str,
        seed: int,
        precision: Tensor | None = None,
        num_rows: int | None = None,
    ) -> Pilot:
        """The work of :meth:`from_data`, for rows (n, d) and standardised targets (n, T).

        If the rows are a sample, ``num_rows`` tells of how many.
        """
        if not len(x):
            raise ValueError("from_data needs at least one row.")
        check_inputs(x, None)
        linear = construction.is_linear(interpolation)

        def build(geometry: Geometry) -> DigitalNetInterpolationKernel:
            return cls._learned(geometry).to(x.device, torch.float32)

        planner = Planner(build, linear, num_rows or len(x), x, targets, precision, bounds, seed)
        return plan_ladder(planner) if planner.wants_ladder(layout) else plan_table(planner)

    @classmethod
    def _learned(
        cls, geometry: Geometry, batch_shape: torch.Size | None = None, active_dims: Any = None
    ) -> DigitalNetInterpolationKernel:
        width = geometry.input_map.num_features
        base = DigitalShiftInvariantKernel(width, "learned", batch_shape=batch_shape)
        return cls(base, geometry=geometry, active_dims=active_dims)

    def spectrum(self) -> Tensor:
        """The Walsh coefficients of all nets: each K_r's eigenvalues over its size."""
        geometry = self.geometry
        weights = self.net_weights[..., torch.from_numpy(geometry.groups)]
        if len(geometry.net_points):
            given = (weights * self.net_spectrum()).to(weights.dtype)
            return geometry.with_outer_net([given], given.sum(-1))
        combine = geometry.kronecker_spectrum
        width = geometry.input_map.num_features
        table = self.base_kernel.log_walsh_coefficients(width, combine.max_digits)
        return geometry.with_outer_net(combine(table, weights), weights.sum(-1))

    def inducing_covariance(self, net: int = 0) -> DyadicLinearOperator:
        """K_UU of one net, in box order and in float64."""
        start, stop = self.geometry.layout.starts[net : net + 2]
        spectrum = self.spectrum()[..., start:stop].double()
        return DyadicLinearOperator(fwht(spectrum) * spectrum.shape[-1] ** 0.5)

    def _forward(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor | LinearOperator:
        for x in (x1, x2):
            check_inputs(x, self.geometry.input_map.num_dims)
        spectrum = self.spectrum()
        dtype = torch.promote_types(spectrum.dtype, torch.promote_types(x1.dtype, x2.dtype))
        spectrum, x1, x2 = (tensor.to(dtype) for tensor in (spectrum, x1, x2))
        operator = DigitalNetInterpolatedLinearOperator(spectrum, x1, x2, self.geometry)
        return operator._diagonal() if diag else operator


def _standardised_targets(train_y: Any, x: Tensor) -> tuple[Tensor | None, float]:
    """Return one row of targets for each row of ``x``, and the variance that they had."""
    if train_y is None:
        return None, 1.0
    y, rows = torch.as_tensor(train_y).detach().to(x.device), x.shape[:-1]
    if y.shape[: len(rows)] != rows:
        y = y.movedim(-1, 0)  # (batch, n)
    if y.shape[: len(rows)] != rows:
        raise ValueError(
            f"train_y has shape {tuple(train_y.shape)}, but train_x has {len(x)} rows."
        )
    if not y.is_floating_point() and y.shape == rows and len(y.unique()) <= 32:
        y = torch.nn.functional.one_hot(y.unique(return_inverse=True)[1]) * 8
    y = y.double().reshape(rows.numel(), -1)
    if not y.isfinite().all():
        raise ValueError("train_y contains NaN or infinity. Drop those rows, or omit train_y.")
    return standardised(y)
