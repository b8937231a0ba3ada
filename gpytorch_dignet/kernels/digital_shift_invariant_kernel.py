from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..nets import walsh
from .base import Hyperparameter, ResizableKernel, check_inputs

Order = int | Sequence[int] | str


class DigitalShiftInvariantKernel(ResizableKernel):
    r"""A kernel on the unit cube that depends only on the digit-wise difference of its inputs.

    .. math:: k(x, z) = \prod_j \left(1 + w_j K_j(x_j \oplus z_j)\right)

    Orders 1 to 4 have the values of qmcpy's ``KernelDigShiftInvar``. With ``order="learned"``,
    the Walsh index with set digits :math:`a_1 > a_2 > \dots` has the coefficient
    :math:`\frac12 2^{-p a_1} \prod_{i>1} h 2^{-q a_i}` in :math:`K_j`, where p is ``decay``,
    q is ``smoothness`` and h is ``coupling``. Wrap the kernel in ``ScaleKernel`` for a scale.

    Args:
        order: 1 to 4, one such order for each column, or ``"learned"``.
        weights_prior: a prior on the ``weights`` w.
        weights_constraint: by default, positive.
        **kwargs: ``ard_num_dims``, ``batch_shape`` and ``active_dims``, as for any kernel.

    >>> kernel = DigitalShiftInvariantKernel(order=1)
    >>> kernel.weights = 1.0
    >>> kernel(torch.tensor([0.0]), torch.tensor([0.0, 0.25, 0.5])).to_dense().detach()
    tensor([[2.0000, 1.2500, 0.5000]])
    """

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

    def _adopt_state(self, state: dict[str, Any], prefix: str) -> None:
        self._set_orders(state.pop(f"{prefix}orders", torch.tensor(self.orders)).tolist())
        width = state.get(f"{prefix}raw_weights", self.raw_weights).shape[-1]
        if width != self.raw_weights.shape[-1]:
            self.ard_num_dims = width if width > 1 else None

    def _series(self, num_dims: int) -> list[Tensor]:
        """The learned p, q and h, each of shape (..., d)."""
        values = self.decay, self.smoothness, self.coupling
        return [value.squeeze(-2).expand(*self.batch_shape, num_dims) for value in values]

    def log_walsh_coefficients(self, num_dims: int, digits: int) -> Tensor:
        """Return the logs of each column's first ``2 ** digits`` coefficients: (..., d, 2^b)."""
        log_weights = self.weights.mT.log().expand(*self.batch_shape, num_dims, 1)
        if not self.orders:
            p, q, h = self._series(num_dims)
            logs = walsh.learned_log_coefficients(p, q, h, digits)
        else:
            logs = _fixed_order_table(tuple(self.orders), digits).to(log_weights)
        return torch.nn.functional.pad(logs + log_weights, (1, 0))

    def from_differences(self, differences: Sequence[Tensor] | Tensor, num_dims: int) -> Tensor:
        """Return the kernel in float64, given each column's integer differences (..., N)."""
        weights = self.weights.double().expand(*self.batch_shape, 1, num_dims)
        orders = np.broadcast_to(self.orders or 0, num_dims)
        product = weights.new_ones(())
        for j, difference in enumerate(differences):
            if not self.orders:
                batch = torch.broadcast_shapes(self.batch_shape, difference.shape[:-1])
                p, q, h = (value[..., j].expand(batch) for value in self._series(num_dims))
                part = walsh.learned_values(difference.expand(*batch, -1), p, q, h)
            else:
                part = walsh.fixed_order_values(difference, orders[j])
            product = product * (1 + weights[..., j] * part)
        return product

    def evaluate(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        """The kernel matrix, or its row-paired values, in float64."""
        for x in (x1, x2):
            check_inputs(x, self.ard_num_dims)
            if ((x < 0) | (x > 1)).any():
                raise ValueError(
                    "DigitalShiftInvariantKernel needs inputs in [0, 1]. Rescale them, or use "
                    "DigitalNetInterpolationKernel.from_data, which takes any units."
                )
        pairs = zip(walsh.to_digits(x1).unbind(-1), walsh.to_digits(x2).unbind(-1), strict=True)
        xor = (a ^ b if diag else (a[..., :, None] ^ b[..., None, :]).flatten(-2) for a, b in pairs)
        values = self.from_differences(xor, x1.shape[-1])
        return values if diag else values.unflatten(-1, (x1.shape[-2], x2.shape[-2]))

    def _forward(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return self.evaluate(x1, x2, diag).to(self.raw_weights.dtype)


@functools.lru_cache(maxsize=8)
def _fixed_order_table(orders: tuple[int, ...], digits: int) -> Tensor:
    return torch.stack([walsh.fixed_order_log_coefficients(order, digits) for order in orders])
