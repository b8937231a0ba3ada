from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from gpytorch.priors import Prior
from linear_operator import LinearOperator
from linear_operator.operators import KernelLinearOperator
from torch import Tensor

from .. import limits
from ..designs.recognition import find_design, to_unit_cube
from ..nets import walsh
from ..nets.construction import as_bounds
from ..operators.design_linear_operator import DesignLinearOperator
from ..primitives import series
from .base import Hyperparameter, ResizableKernel, check_inputs
from .prediction_strategy import DesignPredictionStrategy

Order = int | Sequence[int] | str
#: In eval mode, larger matrices are computed only in the parts that are asked for.
_LAZY_ENTRIES = 1 << 18


class DigitalShiftInvariantKernel(ResizableKernel):
    r"""A kernel on the unit cube that depends only on the digit-wise difference of its inputs.

    .. math:: k(x, z) = \prod_j \left(1 + w_j K_j(x_j \oplus z_j)\right)

    Orders 1 to 4 have the values of qmcpy's ``KernelDigShiftInvar``. With ``order="learned"``,
    the Walsh index with set digits :math:`a_1 > a_2 > \dots` has the coefficient
    :math:`\frac12 2^{-p a_1} \prod_{i>1} h 2^{-q a_i}` in :math:`K_j`, where p is ``decay``,
    q is ``smoothness`` and h is ``coupling``. Wrap the kernel in ``ScaleKernel`` for a scale.

    On training rows that are a digital net, with equal noise, an ``ExactGP`` on this kernel is
    exact in O(n log n). On other rows its matrix is dense.

    Args:
        order: 1 to 4, one such order for each column, or ``"learned"``.
        weights_prior: a prior on the ``weights`` w.
        weights_constraint: by default, positive.
        bounds: ``(low, high)`` for each column, to take inputs in those units.
        **kwargs: ``ard_num_dims``, ``batch_shape`` and ``active_dims``, as for any kernel.

    >>> kernel = DigitalShiftInvariantKernel(order=1)
    >>> kernel.weights = 1.0
    >>> kernel(torch.tensor([0.0]), torch.tensor([0.0, 0.25, 0.5])).to_dense().detach()
    tensor([[2.0000, 1.2500, 0.5000]])
    """

    ard_num_dims: int | None
    weights = Hyperparameter()
    decay = Hyperparameter()
    smoothness = Hyperparameter()
    coupling = Hyperparameter()

    def __init__(
        self,
        ard_num_dims: int | None = None,
        order: Order = 2,
        weights_prior: Prior | None = None,
        weights_constraint: Interval | None = None,
        bounds: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ard_num_dims=ard_num_dims, **kwargs)
        learned, orders = isinstance(order, str) and order == "learned", np.ravel(order).tolist()
        if not learned and (not orders or not set(orders) <= {1, 2, 3, 4}):
            raise ValueError(
                f"order must be 1, 2, 3, 4, a list of those or 'learned', not {order}."
            )
        if len(orders) > 1:
            if ard_num_dims not in (None, len(orders)):
                raise ValueError(f"order has {len(orders)} entries for {ard_num_dims} columns.")
            self.ard_num_dims = len(orders)
        self.bounds = None if bounds is None else torch.tensor(as_bounds(bounds, self.ard_num_dims))
        if self.bounds is not None:
            self.ard_num_dims = self.bounds.shape[1]
        d = self.ard_num_dims or 1
        shape = (*self.batch_shape, 1, d)
        self.add_hyperparameter(
            "weights", shape, 2 ** (1 / d) - 1, weights_prior, weights_constraint
        )
        self._set_orders([] if learned else [int(entry) for entry in orders])

    def _set_orders(self, orders: list[int]) -> None:
        """Fix the orders, or with none, learn the spectrum."""
        self.orders = orders
        for name, value in {"decay": 2.0, "smoothness": 0.5, "coupling": 0.5}.items():
            if not orders and f"raw_{name}" not in self._parameters:
                self.add_hyperparameter(name, self.raw_weights.shape, value)
                self.to(self.raw_weights)
            elif orders and f"raw_{name}" in self._parameters:
                delattr(self, f"raw_{name}")
                delattr(self, f"raw_{name}_constraint")
                del self._constraints[f"raw_{name}_constraint"]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[f"{prefix}orders"] = torch.tensor(self.orders, dtype=torch.long)
        destination[f"{prefix}bounds"] = torch.empty(2, 0) if self.bounds is None else self.bounds

    def _adopt_state(self, state: dict[str, Any], prefix: str) -> None:
        self._set_orders(state.pop(f"{prefix}orders", torch.tensor(self.orders)).tolist())
        if f"{prefix}bounds" in state:
            bounds = state.pop(f"{prefix}bounds")
            self.bounds = bounds.to("cpu", copy=True) if bounds.numel() else None
        saved: Any = state.get(f"{prefix}raw_weights", self.raw_weights)
        width = saved.shape[-1]
        if width != self.raw_weights.shape[-1]:
            self.ard_num_dims = width if width > 1 else None

    def log_walsh_coefficients(self, num_dims: int, digits: int) -> Tensor:
        """Return the logs of each column's first ``2 ** digits`` coefficients: (..., d, 2^b)."""
        log_weights = self.weights.mT.log().expand(*self.batch_shape, num_dims, 1)
        if not self.orders:
            _, p, q, h = (value.squeeze(-2) for value in self._hyperparameters(num_dims).values())
            logs = walsh.learned_log_coefficients(p, q, h, digits)
        else:
            logs = _fixed_order_table(tuple(self.orders), digits).to(log_weights)
        return torch.nn.functional.pad(logs + log_weights, (1, 0))

    def _hyperparameters(self, num_dims: int) -> dict[str, Tensor]:
        names = ["weights"] if self.orders else ["weights", "decay", "smoothness", "coupling"]
        return {name: getattr(self, name).expand(*self.batch_shape, 1, num_dims) for name in names}

    def first_column(self, digits: Tensor) -> Tensor:
        """The float64 kernel between a net's first point and all its points, digits (d, n)."""
        values = self._hyperparameters(len(digits))
        if self.orders or self.batch_shape:
            return _from_differences(digits ^ digits[:, :1], self.orders, **values)
        tables = walsh.learned_tables(*(value[0] for value in values.values()))
        return series.products(digits[:, :1], digits, tables)[0]

    def _to_cube(self, x: Tensor) -> Tensor:
        check_inputs(x, self.ard_num_dims)
        x = x.detach()
        unit = x if self.bounds is None else to_unit_cube(x, *self.bounds.to(x.device))
        if ((unit < 0) | (unit > 1)).any():
            raise ValueError(
                "DigitalShiftInvariantKernel needs inputs in [0, 1], or within its bounds. Rescale "
                "them, or use DigitalNetInterpolationKernel.from_data, which takes any units."
            )
        return unit

    def evaluate(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        """The dense kernel matrix, or its row-paired values, in float64."""
        values = self._hyperparameters(x1.shape[-1])
        return _matrix(
            self._to_cube(x1), self._to_cube(x2), self.orders, diag, torch.float64, **values
        )

    def _forward(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor | LinearOperator:
        dtype = torch.promote_types(self.raw_weights.dtype, x1.dtype)
        square = not diag and x1.ndim == 2 and torch.equal(x1, x2)
        if square and (design := find_design(self._to_cube(x1))):
            return DesignLinearOperator(
                x1.new_ones(1, dtype=dtype), self.first_column(design.digits), design
            )
        if diag or self.training or x1.shape[-2] * x2.shape[-2] <= _LAZY_ENTRIES:
            return self.evaluate(x1, x2, diag).to(dtype)
        function = functools.partial(_matrix, orders=self.orders, dtype=dtype)
        points = (self._to_cube(x) for x in (x1, x2))
        values = {
            name: value.to(dtype) for name, value in self._hyperparameters(x1.shape[-1]).items()
        }
        return _LazyMatrix(*points, covar_func=function, **values)

    def prediction_strategy(self, *args: Any, **kwargs: Any) -> DefaultPredictionStrategy:
        return DesignPredictionStrategy(*args, **kwargs)


class _LazyMatrix(KernelLinearOperator):
    """Its dtype is the hyperparameters', since the points stay in float64."""

    @property
    def dtype(self) -> torch.dtype:
        return self._kwargs["weights"].dtype

    def to_dense(self) -> Tensor:
        return self.covar_mat


def _from_differences(differences: Iterable[Tensor], orders: list[int], **values: Tensor) -> Tensor:
    """The kernel in float64, from each column's integer differences (..., N)."""
    weights = values["weights"].double()
    product, every = weights.new_ones(()), np.broadcast_to(orders or 0, weights.shape[-1])
    names = ("weights", "decay", "smoothness", "coupling")
    for j, difference in enumerate(differences):
        if orders:
            factor = 1 + weights[..., j] * walsh.fixed_order_values(difference, every[j])
        else:
            tables = walsh.learned_tables(*(values[name][..., 0, j] for name in names))
            batch = torch.broadcast_shapes(tables.shape[:-3], difference.shape[:-1])
            factor = series.factors(
                difference.expand(*batch, -1), tables.expand(*batch, -1, -1, -1)
            )
        product = product * factor
    return product


def _matrix(
    x1: Tensor,
    x2: Tensor,
    orders: list[int],
    diag: bool = False,
    dtype: torch.dtype = torch.float64,
    **values: Tensor,
) -> Tensor:
    limits.require_memory(
        0 if diag else 100 * x1[..., 0].numel() * x2.shape[-2],
        "The dense matrix of a DigitalShiftInvariantKernel on rows that are not a net",
        "Wrap it in a DigitalNetInterpolationKernel.",
    )
    pairs = zip(walsh.to_digits(x1).unbind(-1), walsh.to_digits(x2).unbind(-1), strict=True)
    xor = (a ^ b if diag else (a[..., :, None] ^ b[..., None, :]).flatten(-2) for a, b in pairs)
    product = _from_differences(xor, orders, **values).to(dtype)
    return product if diag else product.unflatten(-1, (x1.shape[-2], x2.shape[-2]))


@functools.lru_cache(maxsize=8)
def _fixed_order_table(orders: tuple[int, ...], digits: int) -> Tensor:
    return torch.stack([walsh.fixed_order_log_coefficients(order, digits) for order in orders])
