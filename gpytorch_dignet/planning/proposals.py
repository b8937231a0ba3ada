"""Features and candidate nets that are read off the training rows, before any GP is fitted."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch
from scipy.spatial import cKDTree

from ..nets.construction import MAX_COORDINATES
from ..nets.input_map import FADE_RATE, InputMap, Warp

#: How far a tabular column's map goes from linear toward its ranks.
_RANK_SHARE = 0.8
#: Room around coordinates, as a share of their range, in which fine nets lose track of the data.
_MARGIN = 1 / 32
_PATCH_ROWS = 256


def looks_like_coordinates(sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Few columns, each with many values that spread over its range."""
    varying = sample[:, high > low]
    lower, upper = np.quantile(varying, [0.1, 0.9], axis=0)
    spread = (upper - lower >= 0.15 * (high - low)[high > low]).all()
    fine = all(len(np.unique(column)) >= min(16, len(sample) // 2) for column in varying.T)
    return bool(0 < varying.shape[1] <= MAX_COORDINATES and spread and fine)


def coordinate_map(low: np.ndarray, high: np.ndarray) -> InputMap:
    margin = _MARGIN * (high - low)
    return InputMap.from_warp(Warp.linear(low - margin, high + margin))


def table_map(sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> InputMap:
    return InputMap.from_warp(Warp.from_quantiles(np.vstack([sample, low, high]), _RANK_SHARE))


def features(input_map: InputMap, x: np.ndarray) -> np.ndarray:
    return input_map(torch.from_numpy(x)).numpy()[: input_map.num_features]


def with_directions(input_map: InputMap, sample: np.ndarray, directions: np.ndarray) -> InputMap:
    """Append oblique features."""
    directions = np.vstack([input_map.directions, directions])
    projected = directions @ features(input_map, sample)[: input_map.num_dims]
    warp = Warp.from_quantiles(projected.T, _RANK_SHARE)
    return dataclasses.replace(input_map, directions=directions, oblique_warp=warp)


def _roots(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The symmetric root of the covariance of (d, n), and its pseudo-inverse."""
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(columns, bias=True)))
    keep = values > 1e-5 * values[-1]
    vectors, roots = vectors[:, keep], np.sqrt(values[keep])
    return (vectors * roots) @ vectors.T, (vectors / roots) @ vectors.T


def whitening_directions(columns: np.ndarray) -> np.ndarray:
    """Uncorrelated features, each as near to one column as can be."""
    return _roots(columns)[1][np.ptp(columns, axis=1) > 0]


def gradient_directions(columns: np.ndarray, gradients: np.ndarray, count: int) -> np.ndarray:
    """The directions in which a fitted function changes most, from its gradients (d, n)."""
    root, inverse = _roots(columns)
    whitened = root @ gradients
    lengths = np.linalg.norm(whitened, axis=0)
    whitened /= np.maximum(lengths, np.median(lengths) + 1e-30)  # a few cliffs must not dominate
    values, vectors = np.linalg.eigh(whitened @ whitened.T)
    vectors = vectors[:, values > 1e-4 * values[-1]][:, ::-1][:, :count]
    return (vectors * np.sign(vectors.sum(0) + 1e-30)).T @ inverse


def trimmed(input_map: InputMap, use: np.ndarray) -> tuple[InputMap, np.ndarray]:
    """Drop the oblique features with no ``use``; return the map and which features remain.

    Leaving the range matters only in so far as a column is used.
    """
    d, oblique = input_map.num_dims, input_map.oblique_warp
    kept = use[d:] > 0
    directions = np.abs(input_map.directions[kept])
    total = use[:d] + use[d:][kept] @ (directions / (directions.sum(1, keepdims=True) + 1e-30))
    rates = FADE_RATE * np.minimum(2 * total / (total.max() + 1e-30), 1)
    warp = Warp(oblique.knots[kept], oblique.levels[kept])
    remaining = np.r_[[True] * d, kept]
    return InputMap(input_map.warp, input_map.directions[kept], warp, rates), remaining


def training_rows(
    rng: np.random.Generator, input_map: InputMap | None, x: torch.Tensor, count: int
) -> np.ndarray:
    """Choose about ``count`` rows for fitting hyperparameters.

    Given a map of coordinates, half of them come in patches of full density, because a random
    subset says nothing about distances below its own spacing.
    """
    n = len(x)
    if n <= 1.25 * count:
        return np.arange(n)
    if input_map is None:
        return np.sort(rng.choice(n, count, replace=False))
    scattered = rng.choice(n, count // 2, replace=False)
    d = input_map.num_dims
    cube = np.concatenate([input_map(part)[:d].T.numpy(force=True) for part in x.split(1 << 20)])
    order = cKDTree(cube, _PATCH_ROWS, compact_nodes=False, balanced_tree=False).indices
    patches = rng.choice(n // _PATCH_ROWS, math.ceil(count / 2 / _PATCH_ROWS), replace=False)
    return np.union1d(scattered, order[patches[:, None] * _PATCH_ROWS + np.arange(_PATCH_ROWS)])


def box_variances(cube: np.ndarray, targets: np.ndarray, shapes: list[np.ndarray]) -> np.ndarray:
    """The pooled variance of targets (n, T) within each shape's boxes; NaN if too few share."""
    variances = []
    for shape in shapes:
        cells = np.minimum(cube.T * 2.0**shape, 2.0**shape - 1).astype(np.int64)
        box = np.unique(np.ravel_multi_index(cells.T, 1 << shape), return_inverse=True)[1]
        counts = np.bincount(box)
        squares = sum(np.square(t - (np.bincount(box, t) / counts)[box]).sum() for t in targets.T)
        freedom = len(box) - len(counts)
        variances.append(squares / freedom / targets.shape[1] if freedom >= 8 else np.nan)
    return np.array(variances)
