"""Turning a table into a matrix of floats, the same whatever its spelling and column order."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .columns import MAX_ONE_HOT, Table

#: Among many categories, one that has fewer rows than this is treated as unseen.
_LEAST_CATEGORY_ROWS = 8
#: Among few, an unseen one lies this far outside the range, which widens its intervals by as much
#: as the column matters.
_UNSEEN_DISTANCE = 0.05


@dataclass
class Encoder:
    """Fills gaps, spreads categories over columns, drops redundant columns and sorts the rest.

    Attributes:
        rules: for a number or time, ``{"fill": median, "flag": whether gaps get a column}``;
            for categories, ``{"codes": {category: row}, "other": row}``.
        kept: the encoded columns that remain, in an order that depends only on their values.
    """

    names: list[str] | None
    kinds: list[str]
    rules: list[dict[str, Any]]
    kept: list[int]

    @classmethod
    def fit(cls, table: Table, targets: np.ndarray, weights: np.ndarray) -> Encoder:
        """``targets`` (n, T) are standardised; they order columns and large sets of categories."""
        rules = [
            _category_rule(column, targets, weights) if kind == "category" else _number_rule(column)
            for column, kind in zip(table.columns, table.kinds, strict=True)
        ]
        encoder, shares = cls(table.names, table.kinds, rules, []), weights / weights.sum()
        keys: dict[bytes, tuple[float, int]] = {}
        for j, column in enumerate(encoder._encode(table)):
            if span := np.ptp(column):
                unit = (column - column.min()) / span
                centred = shares * (unit - shares @ unit)
                key = shares @ unit + np.pi * centred @ unit + np.square(centred @ targets).sum()
                keys.setdefault(hashlib.sha256(unit.data).digest(), (round(key, 9), j))
        encoder.kept = [j for _, j in sorted(keys.values())] or [0]
        return encoder

    def _encode(self, table: Table) -> list[np.ndarray]:
        encoded: list[np.ndarray] = []
        for j, (column, rule) in enumerate(zip(table.columns, self.rules, strict=True)):
            if "codes" in rule:
                rows = {category: k for k, category in enumerate(rule["codes"])}
                index = np.fromiter((rows.get(value, -1) for value in column), np.intp, len(column))
                encoded += list(np.array([*rule["codes"].values(), rule["other"]])[index].T)
                continue
            values = np.asarray(column, dtype=np.float64)
            if np.isinf(values).any():
                raise ValueError(
                    f"{table.label(j)} contains infinity. Use NaN for a missing value."
                )
            gaps = np.isnan(values)
            encoded += [np.where(gaps, rule["fill"], values), *[gaps * 1.0] * rule["flag"]]
        return encoded

    def __call__(self, table: Table) -> torch.Tensor:
        encoded = self._encode(table)
        return torch.from_numpy(np.stack([encoded[j] for j in self.kept], axis=1))

    @property
    def is_numeric(self) -> bool:
        """Whether each column is encoded as itself."""
        return "category" not in self.kinds and not any(rule["flag"] for rule in self.rules)

    def encode_bounds(self, bounds: np.ndarray) -> np.ndarray:
        """Turn the lows and highs (2, d) of numeric columns into pairs for the encoded ones."""
        if not self.is_numeric:
            raise ValueError(
                "Bounds, averages and Sobol' indices need numeric columns with no missing values."
            )
        return bounds.T[self.kept]


def _number_rule(column: np.ndarray) -> dict[str, Any]:
    known = column[np.isfinite(column)][:: len(column) // 100_000 + 1].astype(np.float64)
    return {
        "fill": float(np.median(known)) if len(known) else 0.0,
        "flag": bool(np.isnan(column).any()),
    }


def _category_rule(column: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Few categories get a column each; many are placed at their shrunken mean targets."""
    counts = Counter(column.tolist())
    if len(counts) <= MAX_ONE_HOT:
        codes = np.eye(len(counts))
    else:
        rows = {category: k for k, category in enumerate(counts)}
        index, scaled = np.array([rows[value] for value in column]), weights / weights.mean()
        sums = np.stack([np.bincount(index, scaled * target) for target in targets.T], axis=1)
        codes = sums / (np.bincount(index, scaled)[:, None] + 2)
        codes = codes[:, np.argsort(-codes.var(0))[:4]]
    least = 1 if len(counts) <= MAX_ONE_HOT else _LEAST_CATEGORY_ROWS
    common = {
        c: code.tolist() for (c, k), code in zip(counts.items(), codes, strict=True) if k >= least
    }
    other = -_UNSEEN_DISTANCE / len(counts) if len(counts) <= MAX_ONE_HOT else 0.0
    return {"codes": common, "other": [other] * codes.shape[1]}
