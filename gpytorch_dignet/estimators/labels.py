"""What the classifiers share: labels, weights, and predicting the likeliest class."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight

from .. import limits
from ..data.columns import to_numpy
from ..data.source import CHUNK_ROWS


def read_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray:
    if sample_weight is None:
        return np.broadcast_to(1.0, len(y))
    return _check_sample_weight(to_numpy(sample_weight), y, ensure_non_negative=True)


def read_labels(y: Any, owner: object) -> np.ndarray:
    if y is None:
        raise ValueError(
            f"{type(owner).__name__} requires y to be passed, but the target y is None."
        )
    labels = column_or_1d(
        check_array(to_numpy(y), ensure_2d=False, dtype=None, input_name="y"), warn=True
    )
    if labels.dtype == object and not isinstance(labels[0], str):
        labels = np.array(labels.tolist())
    for part in np.array_split(labels, len(labels) // CHUNK_ROWS + 1):
        check_classification_targets(part)
    return labels


def tally(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the weight of each."""
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) > limits.MAX_CLASSES:
        raise ValueError(f"y has {len(classes)} classes, and the limit is {limits.MAX_CLASSES}.")
    return classes, np.bincount(codes, weights)


class Classifier(ClassifierMixin):
    class_weight: Any

    def _set_classes(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Set ``classes_`` and their weights, and return the total weight of each."""
        self.classes_, totals = tally(labels, weights)
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=self.classes_, sample_weight=totals
        )
        self._class_weights = np.nan_to_num(by_class, posinf=0)
        if np.count_nonzero(totals * self._class_weights) < 2:
            raise ValueError("Classification needs at least two classes, but y has only one class.")
        return totals * self._class_weights

    def _count(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each row's weight in the column of its class, (n, C)."""
        members = labels[:, None] == self.classes_
        if not members.any(1).all():
            raise ValueError(
                f"The classes {np.unique(labels[~members.any(1)])} are new. Fit again."
            )
        return members * self._class_weights * weights[:, None]

    def predict_proba(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
