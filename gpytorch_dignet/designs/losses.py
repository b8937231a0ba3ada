"""Losses of a GP whose covariance the Walsh-Hadamard transform diagonalises, per observation.

They take the eigenvalues, noise included, and the orthonormal transform of the centred targets.
"""

from __future__ import annotations

import math

from torch import Tensor


def cross_validation_error(eigenvalues: Tensor, coefficients: Tensor) -> Tensor:
    """The mean squared leave-one-out error. All rows have one leverage, so this is also GCV."""
    precisions = eigenvalues.reciprocal()
    return (coefficients * precisions).square().mean(-1) / precisions.mean(-1).square()


def leave_one_out_log_likelihood(eigenvalues: Tensor, coefficients: Tensor) -> Tensor:
    precision = eigenvalues.reciprocal().mean(-1)
    error = cross_validation_error(eigenvalues, coefficients)
    return (precision.log() - precision * error - math.log(2 * math.pi)) / 2


def profiled(loss: str, eigenvalues: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Return a loss at its best overall scale, up to a constant, and that scale."""
    if loss == "marginal":
        scale = (coefficients.square() / eigenvalues).mean(-1)
        return scale.log() + eigenvalues.log().mean(-1), scale
    error = cross_validation_error(eigenvalues, coefficients)
    return error.log(), error * eigenvalues.reciprocal().mean(-1)
