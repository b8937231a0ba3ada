from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator, settings
from linear_operator.operators import AddedDiagLinearOperator, DiagLinearOperator
from torch import Tensor

from ..solver.system import System, build_system
from .direct_solves import DirectSolves
from .structure import Index, as_covariance, is_structured, pick, prior_samples

#: BoTorch raises ``max_cholesky_size`` on import, because stock solves are inexact. These are not.
_DENSE_SIZE_WITHOUT_FAST_SOLVES = 800


def max_dense_size() -> int:
    size = settings.max_cholesky_size.value()
    fast = settings.fast_computations.solves.on() and settings.fast_computations.log_prob.on()
    return size if fast else min(size, _DENSE_SIZE_WITHOUT_FAST_SOLVES)


def with_noise(samples: Tensor, operator: AddedDiagLinearOperator) -> Tensor:
    return samples + torch.randn_like(samples) * operator._diag_tensor._diagonal().sqrt()


class NoisyLinearOperator(DirectSolves, AddedDiagLinearOperator):
    """A structured covariance plus diagonal noise, with this package's solver.

    Up to ``max_cholesky_size`` rows it uses a Cholesky factor in float64. Beyond, it ignores
    upstream's tolerances and probe counts, and gives the same result on every call.
    """

    @classmethod
    def adopt(cls, operator: LinearOperator) -> NoisyLinearOperator | None:
        """Return the evaluated ``operator`` as this class, if it has the structure."""
        if isinstance(operator, cls):
            return operator
        if isinstance(operator, AddedDiagLinearOperator) and is_structured(operator._linear_op):
            return cls(operator._linear_op, DiagLinearOperator(operator._diag_tensor.diagonal()))
        return None

    def systems(self) -> Iterator[tuple[Index, System]]:
        noise = self._diag_tensor._diagonal().detach()
        for index in np.ndindex(*self.batch_shape):
            covariance = as_covariance(self._linear_op.detach(), [index])
            yield index, build_system(covariance, pick(noise, index, 1), max_dense_size())

    def _apply(self, function: type[torch.autograd.Function], rhs: Tensor) -> Any:
        batch = torch.broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        full = self if batch == self.batch_shape else self._expand_batch(batch)
        rhs = rhs.expand(*batch, -1, -1)
        return function.apply(full.representation_tree(), rhs, *full.representation())

    def _solve_columns(self, rhs: Tensor) -> Tensor:
        return self._apply(_Solve, rhs)

    def _inv_quad_logdet_columns(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply(_InvQuadLogdet, rhs)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        total = AddedDiagLinearOperator(self._linear_op + other, self._diag_tensor)
        return self.adopt(total) or total

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._linear_op._mul_constant(other) + self._diag_tensor._mul_constant(other)

    def _sum_batch(self, dim: int) -> LinearOperator:
        return self._linear_op._sum_batch(dim) + self._diag_tensor._sum_batch(dim)

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return with_noise(prior_samples(self._linear_op, num_samples), self)

    def _choose_root_method(self) -> str:
        return "cholesky"


def _derivative(ctx: Any, left: Tensor, right: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of ``sum(left * (A @ right))``, in float64 if anything is."""
    saved = ctx.saved_tensors
    dtype = torch.promote_types(left.dtype, saved[0].dtype)
    needs = ctx.needs_input_grad[2:]
    args = [
        arg.detach().to(dtype).requires_grad_(need) for arg, need in zip(saved, needs, strict=True)
    ]
    grads = ctx.tree(*args)._bilinear_derivative(left.to(dtype), right.to(dtype))
    return tuple(grad if need else None for grad, need in zip(grads, needs, strict=True))


def _stack(parts: Any, batch: torch.Size) -> Tensor:
    stacked = torch.stack(list(parts))
    return stacked.view(batch + stacked.shape[1:])


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Any, rhs: Tensor, *args: Tensor) -> Tensor:
        ctx.tree, ctx.systems = tree, list(tree(*args).systems())
        ctx.save_for_backward(*args)
        ctx.solution = _Solve.run(ctx, rhs)
        return ctx.solution.to(rhs.dtype, copy=True)

    @staticmethod
    def run(ctx: Any, rhs: Tensor) -> Tensor:
        return _stack((system.solve(rhs[index]) for index, system in ctx.systems), rhs.shape[:-2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adjoint = _Solve.run(ctx, grad)
        left, right = torch.cat([adjoint, ctx.solution], -1), torch.cat([ctx.solution, adjoint], -1)
        return None, adjoint, *_derivative(ctx, -left / 2, right)


class _InvQuadLogdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Any, rhs: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        terms = [system.inv_quad_logdet(rhs[index]) for index, system in tree(*args).systems()]
        inv_quad, logdet, *ctx.vectors = (
            _stack(p, rhs.shape[:-2]) for p in zip(*terms, strict=True)
        )
        ctx.tree = tree
        ctx.save_for_backward(*args)
        return inv_quad.to(rhs.dtype), logdet.to(rhs.dtype)

    @staticmethod
    def backward(ctx: Any, by_quad: Tensor, by_logdet: Tensor) -> tuple[Tensor | None, ...]:
        solution, left, right = ctx.vectors
        weighted = solution * by_quad.unsqueeze(-2)
        left = torch.cat([-weighted, left * by_logdet[..., None, None]], dim=-1)
        return None, 2 * weighted, *_derivative(ctx, left, torch.cat([solution, right], dim=-1))
