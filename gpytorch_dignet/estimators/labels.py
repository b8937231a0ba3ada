"""What the classifiers share: labels, weights, and predicting the likeliest class."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight

from .. import limits
from .columns import to_numpy


def read_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray:
    weights = _check_sample_weight(
        to_numpy(sample_weight), y, dtype=np.float64, ensure_non_negative=True
    )
    if not weights.any():
        raise ValueError("Sample weights are all zero, so there is nothing to fit.")
    return np.where(weights > 1e-15 * weights.max(), weights, 0)  # the rest are lost in rounding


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
    check_classification_targets(labels)
    return labels


class Classifier(ClassifierMixin):
    class_weight: Any

    def _count(self, rows: Any, y: Any, sample_weight: Any) -> np.ndarray:
        """Set ``classes_``, and return each row's weight in the column of its class, (n, C)."""
        labels = read_labels(y, self)
        check_consistent_length(rows, labels)
        weights = read_weights(sample_weight, labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) > limits.MAX_CLASSES:
            raise ValueError(
                f"y has {len(self.classes_)} classes, and the limit is {limits.MAX_CLASSES}."
            )
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=labels, sample_weight=weights
        )
        self._class_weights = np.nan_to_num(by_class, posinf=0)
        counts = np.eye(len(self.classes_))[codes] * (weights * self._class_weights[codes])[:, None]
        if np.count_nonzero(counts.any(0)) < 2:
            raise ValueError("Classification needs at least two classes, but y has only one class.")
        return counts

    def predict_proba(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
