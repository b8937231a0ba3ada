"""Decisions from any table of class probabilities."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils import check_array

from .data.columns import to_numpy


def _matrix(values: Any, name: str) -> np.ndarray:
    return check_array(to_numpy(values), dtype=np.float64, input_name=name)


def expected_loss(probabilities: Any, loss: Any = None) -> np.ndarray:
    """Return the expected loss of each decision for each row, (n, decisions).

    Args:
        probabilities: (n, C), with rows that sum to one.
        loss: ``loss[k, j]`` is the cost of decision j when the class is k. By default a wrong
            class costs 1, so the result is the chance of a misclassification.
    """
    table = _matrix(probabilities, "probabilities")
    if (table < 0).any() or not np.allclose(table.sum(1), 1, rtol=0, atol=1e-3):
        raise ValueError("Each row needs one probability for each class, with a sum of one.")
    costs = 1 - np.eye(table.shape[1]) if loss is None else _matrix(loss, "loss")
    if len(costs) != table.shape[1]:
        raise ValueError(
            f"loss needs one row for each of {table.shape[1]} classes, not {len(costs)}."
        )
    return table @ costs


def decide(
    probabilities: Any, loss: Any = None, reject_cost: float | None = None
) -> np.ma.MaskedArray:
    """Return the number of the decision with the least :func:`expected_loss`, for each row.

    With ``reject_cost``, a row is rejected where every decision is expected to cost more; under
    the default loss, where no class is as likely as ``1 - reject_cost``. Rejected rows are masked,
    and hold a number that indexes no class, so they cannot pass for a decision.

    >>> decide([[0.9, 0.1], [0.45, 0.55]], reject_cost=0.3).tolist()
    [0, None]
    >>> decide([[0.9, 0.1]], loss=[[0, 1], [100, 0]]).tolist()
    [1]
    """
    losses = expected_loss(probabilities, loss)
    if reject_cost is not None and np.isnan(reject_cost):
        raise ValueError("reject_cost must be a number or None, not NaN.")
    rejected = losses.min(1) > (np.inf if reject_cost is None else reject_cost)
    return np.ma.array(np.where(rejected, losses.shape[1], losses.argmin(1)), mask=rejected)
