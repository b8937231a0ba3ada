"""Recognising trees of linear operators that the solver can take, and converting them."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    BlockInterleavedLinearOperator,
    KroneckerProductLinearOperator,
    RootLinearOperator,
    SumLinearOperator,
)
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..primitives.interpolation import LANES
from ..solver.composites import (
    InterleavedCovariance,
    LowRankCovariance,
    SumCovariance,
    TaskCovariance,
)
from ..solver.covariance import Covariance

Index = tuple[int, ...]


class NetOperator(LinearOperator):
    """A leaf of the tree that knows its own covariance."""

    @property
    @abstractmethod
    def is_covariance(self) -> bool:
        """Whether both sides are the same rows."""

    @abstractmethod
    def covariance(self, members: list[Index]) -> Covariance:
        """See :func:`as_covariance`."""


def pick(tensor: Tensor, index: Index, event_ndim: int) -> Tensor:
    """Take one member of a batch from a tensor whose batch dimensions broadcast to it."""
    sizes = tensor.shape[: tensor.ndim - event_ndim]
    own = index[len(index) - len(sizes) :]
    return tensor[tuple(i % size for i, size in zip(own, sizes, strict=True))]


def is_structured(operator: LinearOperator) -> bool:
    """Whether this is nets, perhaps with low-rank terms added or with several outputs."""
    if isinstance(operator, NetOperator):
        return operator.is_covariance
    if isinstance(operator, KroneckerProductLinearOperator):
        return len(operator.linear_ops) == 2 and is_structured(operator.linear_ops[0])
    if isinstance(operator, BlockInterleavedLinearOperator):
        return is_structured(operator.base_linear_op)
    if isinstance(operator, SumLinearOperator):
        terms = [term for term in operator.linear_ops if not isinstance(term, RootLinearOperator)]
        return bool(terms) and all(map(is_structured, terms))
    return False


def as_covariance(operator: LinearOperator, members: list[Index]) -> Covariance:
    """Convert members of a structured batch that share their parameters, one after another."""
    if isinstance(operator, NetOperator):
        return operator.covariance(members)
    if isinstance(operator, RootLinearOperator):
        root = operator.root.to_dense()
        return LowRankCovariance(torch.cat([pick(root, index, 2) for index in members]))
    if isinstance(operator, KroneckerProductLinearOperator):
        data, tasks = operator.linear_ops
        root = psd_safe_cholesky(pick(tasks.to_dense(), members[0], 2).double())
        return TaskCovariance(as_covariance(data, members), root)
    if isinstance(operator, BlockInterleavedLinearOperator):
        outputs = ([(*index, k) for index in members] for k in range(operator.num_blocks))
        return InterleavedCovariance([as_covariance(operator.base_linear_op, m) for m in outputs])
    return SumCovariance([as_covariance(term, members) for term in operator.linear_ops])


def prior_samples(operator: LinearOperator, count: int) -> Tensor:
    """Draw exactly from a structured operator, from torch's generator: (count, ..., n)."""
    out = torch.empty(count, *operator.shape[:-1], dtype=operator.dtype, device=operator.device)
    for index in np.ndindex(*operator.batch_shape):
        covariance = as_covariance(operator, [index])
        for first in range(0, count, LANES):
            white = out.new_empty(covariance.num_weights, min(LANES, count - first)).normal_()
            samples = covariance.evaluate(covariance.colour_(white))
            out[(slice(first, first + LANES), *index)] = samples.T
    return out
