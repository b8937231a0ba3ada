"""Five places where GPyTorch offers a plugin no way in, and would be dense, inexact or slow.

Each wrapper acts only on covariances that contain this package's kernel, and otherwise calls the
original. They are installed when the first such kernel is built, not on import.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import exact_gp
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    BlockInterleavedLinearOperator,
    MaskedLinearOperator,
    SumLinearOperator,
)
from torch import Tensor

from ..operators.noisy_linear_operator import NoisyLinearOperator, with_noise
from ..operators.structure import NetOperator, is_structured, prior_samples
from .net_kernel import NetKernel
from .prediction_strategy import DigitalNetPredictionStrategy


def _has_nets(operator: object) -> bool:
    if isinstance(operator, LazyEvaluatedKernelTensor):
        return any(isinstance(module, NetKernel) for module in operator.kernel.modules())
    if isinstance(operator, LinearOperator):
        return isinstance(operator, NetOperator) or any(map(_has_nets, operator._args))
    return False


def _noisy(operator: LinearOperator) -> NoisyLinearOperator | None:
    if not isinstance(operator, MaskedLinearOperator):
        return NoisyLinearOperator.adopt(operator.evaluate_kernel())
    whole, rows = _noisy(operator.base), operator.row_mask.nonzero().flatten()
    if whole is None or not isinstance(whole._linear_op, NetOperator):
        return None
    kept = whole._linear_op[..., rows, :][..., rows]
    return kept.add_diagonal(whole._diag_tensor._diagonal()[..., rows])


def _log_prob(original: Callable[..., Tensor], self: MultivariateNormal, value: Tensor) -> Tensor:
    """Sums and multitask kernels hide the noisy operator, and BoTorch's settings bypass it."""
    covariance = self.lazy_covariance_matrix if self.islazy else None
    if not _has_nets(covariance) or (noisy := _noisy(covariance)) is None:
        return original(self, value)
    if not value.isfinite().all():
        raise ValueError("The targets contain NaN or infinity. Drop those rows.")
    inv_quad, logdet = noisy.inv_quad_logdet((value - self.loc).unsqueeze(-1), logdet=True)
    return -0.5 * (inv_quad + logdet + value.shape[-1] * math.log(2 * math.pi))


def _prediction_strategy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only the outermost kernel is asked for a strategy, and sums do not pass the question on."""
    covariance = (kwargs.get("train_prior_dist") or args[1]).lazy_covariance_matrix
    if _has_nets(covariance) and is_structured(covariance.evaluate_kernel()):
        return DigitalNetPredictionStrategy(*args, **kwargs)
    return original(*args, **kwargs)


def _test_prior(
    original: Callable[..., Any],
    self: exact_gp.ExactGP,
    train_inputs: list[Tensor],
    test_inputs: list[Tensor],
    **kwargs: Any,
) -> Any:
    """Each member of a batch of queries would be joined to its own copy of the training rows."""
    strategy = self.prediction_strategy
    if not (isinstance(strategy, DigitalNetPredictionStrategy) and strategy.reads_raw_rows):
        return original(self, train_inputs, test_inputs, **kwargs)
    (train,), (test,) = train_inputs, test_inputs
    batch = torch.broadcast_shapes(train.shape[:-2], test.shape[:-2])
    test = test.to(torch.promote_types(train.dtype, test.dtype)).expand(*batch, -1, -1)
    prior = super(exact_gp.ExactGP, self).__call__(test, **kwargs)
    covariance = prior.lazy_covariance_matrix.evaluate_kernel()
    return prior.loc, covariance, None, prior.batch_shape, prior.event_shape, type(prior)


def _samples(original: Callable[..., Tensor], self: LinearOperator, num_samples: int) -> Tensor:
    """A kernel that is not yet evaluated, or a sum, would be sampled from a truncated root."""
    if _has_nets(self):
        evaluated = self.evaluate_kernel()
        if is_structured(evaluated):
            return prior_samples(evaluated, num_samples)
        if isinstance(evaluated, AddedDiagLinearOperator):
            return with_noise(evaluated._linear_op.zero_mean_mvn_samples(num_samples), evaluated)
    return original(self, num_samples)


def _solver(original: Callable[..., Any], self: LinearOperator, *args: Any, **kwargs: Any) -> Any:
    """Noise is added to a kernel before it is evaluated, so the sum is not of our class."""
    if _has_nets(self) and (noisy := _noisy(self)) is not None:
        return getattr(noisy, original.__name__)(*args, **kwargs)
    return original(self, *args, **kwargs)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@functools.cache
def install() -> None:
    _wrap(gpytorch.distributions.MultivariateNormal, "log_prob", _log_prob)
    _wrap(exact_gp, "prediction_strategy", _prediction_strategy)
    _wrap(exact_gp.ExactGP, "_get_test_prior_mean_and_covariances", _test_prior)
    for owner in (LazyEvaluatedKernelTensor, SumLinearOperator, BlockInterleavedLinearOperator):
        _wrap(owner, "zero_mean_mvn_samples", _samples)
    for name in ("solve", "inv_quad", "inv_quad_logdet"):
        _wrap(AddedDiagLinearOperator, name, _solver)
