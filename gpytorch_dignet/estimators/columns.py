"""Turning tables as users hold them into a matrix of floats, the same whatever their spelling."""

from __future__ import annotations

import contextlib
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from sklearn.utils import check_array

from .. import limits

_MAX_ONE_HOT = 16
#: With more categories than that, one that has fewer rows than this is treated as unseen.
_LEAST_CATEGORY_ROWS = 8
_MISSING = "\0missing"


@dataclass
class Table:
    """Columns of floats (numbers, or times in seconds) or of strings (categories)."""

    columns: list[np.ndarray]
    kinds: list[str]
    names: list[str] | None

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: Any) -> Table:
        return Table([column[rows] for column in self.columns], self.kinds, self.names)

    def range(self) -> np.ndarray:
        """The lows and highs, (2, d); NaN for categories."""
        pairs = zip(self.columns, self.kinds, strict=True)
        numbers = (np.full(1, np.nan) if kind == "category" else column for column, kind in pairs)
        return np.array([(np.fmin.reduce(c), np.fmax.reduce(c)) for c in numbers], dtype=float).T

    def label(self, j: int) -> str:
        return f"Column {self.names[j]!r}" if self.names else f"Column {j}"


def to_numpy(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


def read_table(data: Any, estimator: Any) -> Table:
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        check_array(np.broadcast_to(0.0, frame.shape), ensure_all_finite=False, estimator=estimator)
        names = frame.columns if all(isinstance(name, str) for name in frame.columns) else None
        pairs = [_read_series(series) for series in frame.iter_columns()]
    else:
        array = check_array(
            to_numpy(data), dtype=None, ensure_all_finite=False, estimator=estimator
        )
        names, pairs = None, [_read_array(column) for column in array.T]
    if len(pairs) > limits.MAX_COLUMNS:
        raise ValueError(f"X has {len(pairs)} columns, and the limit is {limits.MAX_COLUMNS}.")
    return Table([column for column, _ in pairs], [kind for _, kind in pairs], names)


def _read_series(series: nw.Series[Any]) -> tuple[np.ndarray, str]:
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return series.cast(nw.Float64).to_numpy(), "number"
    if series.dtype in (nw.Datetime, nw.Date):
        return _read_array(
            series.cast(nw.Datetime("us")).to_numpy() if series.dtype == nw.Date else _utc(series)
        )
    values, missing = series.to_numpy(), series.is_null().to_numpy()
    if series.dtype in (nw.Categorical, nw.Enum, nw.String):
        return _categories(np.where(missing, None, values)), "category"
    return _read_array(values if values.dtype != object else np.where(missing, None, values))


def _utc(series: nw.Series[Any]) -> np.ndarray:
    if getattr(series.dtype, "time_zone", None):
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return series.to_numpy()


def _read_array(values: np.ndarray) -> tuple[np.ndarray, str]:
    if values.dtype.kind in "OUS":
        with contextlib.suppress(ValueError, TypeError):
            return values.astype(np.float64), "number"
        if not any(hasattr(value, "isoformat") for value in values[:1000]):
            return _categories(values), "category"
        values = values.astype("datetime64[us]")
    if values.dtype.kind in "mM":
        origin = values.dtype.type(0, "s")
        return (values - origin) / np.timedelta64(1, "s"), "time"
    return values, "number"


def _categories(values: np.ndarray) -> np.ndarray:
    def spell(value: Any) -> str:
        if value is None or value != value:
            return _MISSING
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    return np.array([spell(value) for value in values.tolist()], dtype=object)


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

    def align(self, table: Table, owner: str) -> Table:
        """Match a table's columns to those of training, by name where both have names."""
        order = list(range(len(table.columns)))
        if self.names and table.names:
            if missing := [name for name in self.names if name not in table.names]:
                raise ValueError(f"X lacks the columns {missing}, which {owner} was fitted on.")
            order = [table.names.index(name) for name in self.names]
        elif len(order) != len(self.kinds):
            raise ValueError(
                f"X has {len(order)} features, but {owner} is expecting {len(self.kinds)} "
                "features as input."
            )
        columns = []
        for j, kind in zip(order, self.kinds, strict=True):
            column, found = table.columns[j], table.kinds[j]
            if kind == "category":
                column = column if found == kind else _categories(column)
            elif found != kind:
                if not (_categories(column) == _MISSING).all():
                    raise ValueError(
                        f"{table.label(j)} held {kind} values in training, but holds {found} "
                        "values now. Convert it to the type that it had."
                    )
                column = np.full(len(column), np.nan)
            columns.append(column)
        return Table(columns, self.kinds, self.names)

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
                "Bounds, averages and sensitivity indices need numeric columns without missing values."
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
    if len(counts) <= _MAX_ONE_HOT:
        codes = np.eye(len(counts))
    else:
        rows = {category: k for k, category in enumerate(counts)}
        index, scaled = np.array([rows[value] for value in column]), weights / weights.mean()
        sums = np.stack([np.bincount(index, scaled * target) for target in targets.T], axis=1)
        codes = sums / (np.bincount(index, scaled)[:, None] + 2)
        codes = codes[:, np.argsort(-codes.var(0))[:4]]
    least = 1 if len(counts) <= _MAX_ONE_HOT else _LEAST_CATEGORY_ROWS
    common = {
        c: code.tolist() for (c, k), code in zip(counts.items(), codes, strict=True) if k >= least
    }
    return {"codes": common, "other": [0.0] * codes.shape[1]}
