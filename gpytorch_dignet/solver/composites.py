"""Covariances that add to or combine the nets': trends, sums and several outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .covariance import Covariance, NetCovariance


@dataclass(eq=False)
class LowRankCovariance(Covariance):
    """``F F^T`` for explicit features (n, k), such as a linear trend."""

    features: Tensor

    def __len__(self) -> int:
        return len(self.features)

    @property
    def num_weights(self) -> int:
        return self.features.shape[1]

    def evaluate(self, weights: Tensor) -> Tensor:
        return self.features.to(weights.dtype) @ weights

    def lift(self, values: Tensor) -> Tensor:
        return self.features.to(values.dtype).T @ values

    def colour_(self, white: Tensor) -> Tensor:
        return white

    def take(self, rows: Tensor) -> Covariance:
        return LowRankCovariance(self.features[rows])

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        return torch.linalg.vecdot(self.features[rows].double(), self.features[columns].double())


@dataclass(eq=False)
class SumCovariance(Covariance):
    """A sum of covariances, whose weights are stacked."""

    terms: Sequence[Covariance]

    def __len__(self) -> int:
        return len(self.terms[0])

    @property
    def num_weights(self) -> int:
        return sum(term.num_weights for term in self.terms)

    def _split(self, weights: Tensor) -> zip[tuple[Covariance, Tensor]]:
        parts = weights.split([term.num_weights for term in self.terms])
        return zip(self.terms, parts, strict=True)

    def evaluate(self, weights: Tensor) -> Tensor:
        return torch.stack([term.evaluate(part) for term, part in self._split(weights)]).sum(0)

    def lift(self, values: Tensor) -> Tensor:
        return torch.cat([term.lift(values) for term in self.terms])

    def colour_(self, white: Tensor) -> Tensor:
        return torch.cat([term.colour_(part) for term, part in self._split(white)])

    def matmul(self, values: Tensor) -> Tensor:
        return functools.reduce(torch.add, (term.matmul(values) for term in self.terms))

    def nets(self) -> list[NetCovariance]:
        if all(term.nets() or isinstance(term, LowRankCovariance) for term in self.terms):
            return [nets for term in self.terms for nets in term.nets()]
        return []

    def take(self, rows: Tensor) -> Covariance:
        return SumCovariance([term.take(rows) for term in self.terms])

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        return functools.reduce(torch.add, (term.entries(rows, columns) for term in self.terms))


class InterleavedCovariance(SumCovariance):
    """Independent outputs at each row, one for each term."""

    def __len__(self) -> int:
        return len(self.terms) * len(self.terms[0])

    def _outputs(self, values: Tensor) -> zip[tuple[Covariance, Tensor]]:
        return zip(self.terms, values.unflatten(0, (-1, len(self.terms))).unbind(1), strict=True)

    def evaluate(self, weights: Tensor) -> Tensor:
        return torch.stack([term.evaluate(w) for term, w in self._split(weights)], 1).flatten(0, 1)

    def lift(self, values: Tensor) -> Tensor:
        return torch.cat([term.lift(part) for term, part in self._outputs(values)])

    def matmul(self, values: Tensor) -> Tensor:
        return torch.stack([term.matmul(v) for term, v in self._outputs(values)], 1).flatten(0, 1)

    def nets(self) -> list[NetCovariance]:
        return []


@dataclass(eq=False)
class TaskCovariance(Covariance):
    """``K (x) (root root^T)``: several correlated tasks at each row, interleaved."""

    data: Covariance
    root: Tensor  # (tasks, tasks)

    def __len__(self) -> int:
        return len(self.data) * len(self.root)

    @property
    def num_weights(self) -> int:
        return self.data.num_weights * len(self.root)

    def _apply(self, function: Callable[[Tensor], Tensor], mix: Tensor, values: Tensor) -> Tensor:
        mixed = mix.to(values.dtype) @ values.unflatten(0, (-1, len(self.root)))
        return function(mixed.flatten(1)).reshape(-1, values.shape[1])

    def evaluate(self, weights: Tensor) -> Tensor:
        return self._apply(self.data.evaluate, self.root, weights)

    def lift(self, values: Tensor) -> Tensor:
        return self._apply(self.data.lift, self.root.T, values)

    def colour_(self, white: Tensor) -> Tensor:
        return self.data.colour_(white.reshape(self.data.num_weights, -1)).reshape(white.shape)

    def matmul(self, values: Tensor) -> Tensor:
        return self._apply(self.data.matmul, self.root @ self.root.T, values)
