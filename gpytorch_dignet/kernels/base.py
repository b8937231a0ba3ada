"""What this package's kernels share: hyperparameters, input checks and loading."""

from __future__ import annotations

import functools
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from linear_operator import LinearOperator
from torch import Tensor


def check_inputs(x: Tensor, num_dims: int | None) -> None:
    if num_dims not in (None, x.shape[-1]):
        raise ValueError(
            f"The kernel was built for {num_dims} columns, but the input has {x.shape[-1]}. "
            "Pass the same columns, or choose some with active_dims."
        )
    if x.numel() and not torch.stack(x.detach().aminmax()).isfinite().all():
        kind = "NaN" if x.isnan().any() else "infinity"
        raise ValueError(f"The kernel's input contains {kind}. Drop or fill those rows first.")


class Hyperparameter:
    """A constrained view ``name`` of the parameter ``raw_name``, in GPyTorch's manner."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._raw = f"raw_{name}"

    def __get__(self, kernel: Any, owner: type | None = None) -> Any:
        if kernel is None:
            return self
        return getattr(kernel, f"{self._raw}_constraint").transform(getattr(kernel, self._raw))

    def __set__(self, kernel: Any, value: Tensor | float) -> None:
        raw = getattr(kernel, self._raw)
        value = torch.as_tensor(value, dtype=raw.dtype, device=raw.device)
        constraint = getattr(kernel, f"{self._raw}_constraint")
        kernel.initialize(**{self._raw: constraint.inverse_transform(value)})


def _get(name: str, kernel: Kernel) -> Tensor:
    return getattr(kernel, name)


def _set(name: str, kernel: Kernel, value: Tensor) -> None:
    setattr(kernel, name, value)


def adopt_shapes(module: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Resize the last dimension of a module's own parameters to that of their saved values."""
    for name, parameter in module.named_parameters(recurse=False):
        saved = state.get(prefix + name, parameter)
        if saved.shape != parameter.shape and saved.shape[:-1] == parameter.shape[:-1]:
            parameter.data, parameter.grad = parameter.new_empty(saved.shape), None


class ResizableKernel(Kernel):
    """A kernel whose parameters take their shapes from the ``state_dict`` that it loads."""

    def add_hyperparameter(
        self,
        name: str,
        shape: tuple[int, ...],
        value: float,
        prior: Prior | None = None,
        constraint: Interval | None = None,
    ) -> None:
        """Register ``raw_name``. It is a logarithm by default, so steps are relative changes."""
        constraint = constraint or Positive(transform=torch.exp, inv_transform=torch.log)
        self.register_parameter(f"raw_{name}", torch.nn.Parameter(torch.zeros(shape)))
        self.register_constraint(f"raw_{name}", constraint)
        allowed = (constraint.lower_bound < value) & (value < constraint.upper_bound)
        if constraint.initial_value is None and allowed.all():
            setattr(self, name, value)
        if prior is not None:
            closures = functools.partial(_get, name), functools.partial(_set, name)
            self.register_prior(f"{name}_prior", prior, *closures)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor | LinearOperator:
        if last_dim_is_batch:
            raise ValueError("last_dim_is_batch is not supported. Add kernels with active_dims.")
        return self._forward(x1, x2, diag)

    def _forward(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor | LinearOperator:
        raise NotImplementedError

    def _adopt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Take from ``state`` whatever is neither a parameter nor a buffer."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._adopt_state(state, prefix)
        adopt_shapes(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)
