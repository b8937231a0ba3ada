"""Reading tables as users hold them into columns of numbers, times and categories."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from sklearn.utils import check_array

from .. import limits

MAX_ONE_HOT = 16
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

    def column_as(self, j: int, kind: str) -> np.ndarray:
        column, found = self.columns[j], self.kinds[j]
        if found == kind:
            return column
        text = column if found == "category" else _categories(column)
        if kind == "category":
            return text
        if found == "category" or (text == _MISSING).all():
            with contextlib.suppress(ValueError):
                return _parse(text, kind)
        stray = next((v for v in text if v != _MISSING and not _parses(v, kind)), text[0])
        raise ValueError(
            f"{self.label(j)} should hold {kind}s, but has the {found} {stray!r}. Convert the "
            "column to one type, with NaN or None for missing values."
        )

    def aligned(self, names: list[str] | None, kinds: list[str], owner: str) -> Table:
        """Match the columns to those that ``owner`` has, by name where both have names."""
        order = list(range(len(self.columns)))
        if names and self.names:
            if missing := [name for name in names if name not in self.names]:
                raise ValueError(f"X lacks the columns {missing}, which {owner} was fitted on.")
            order = [self.names.index(name) for name in names]
        elif len(order) != len(kinds):
            raise ValueError(
                f"X has {len(order)} features, but {owner} is expecting {len(kinds)} "
                "features as input."
            )
        return Table(
            [self.column_as(*pair) for pair in zip(order, kinds, strict=True)], kinds, names
        )

    def with_text_parsed(self) -> Table:
        """Text with many values that are nearly all numbers or times holds those, not categories.

        Whole numbers that recur, such as postcodes, stay categories.
        """
        kinds = list(self.kinds)
        for j, column in enumerate(self.columns):
            distinct = list(dict.fromkeys(column.tolist())) if kinds[j] == "category" else []
            sample = distinct[:200]
            codes = 8 * len(distinct) <= len(column) and all(
                v.isdigit() or v == _MISSING for v in sample
            )
            if len(distinct) > MAX_ONE_HOT and not codes:
                fitting = (
                    k for k in ("number", "time") if np.mean([_parses(v, k) for v in sample]) > 0.8
                )
                kinds[j] = next(fitting, "category")
        return Table([self.column_as(j, kind) for j, kind in enumerate(kinds)], kinds, self.names)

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


def _read_series(series: Any) -> tuple[np.ndarray, str]:
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return series.cast(nw.Float64).to_numpy(), "number"
    if series.dtype in (nw.Datetime, nw.Date):
        return _read_array(
            series.cast(nw.Datetime("us")).to_numpy() if series.dtype == nw.Date else _utc(series)
        )
    values = series.to_numpy()
    if values.dtype == object:
        values = values.copy()
        values[series.is_null().to_numpy()] = None
    if series.dtype in (nw.Categorical, nw.Enum, nw.String):
        return _categories(values), "category"
    return _read_array(values)


def _utc(series: Any) -> np.ndarray:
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


def _parse(text: np.ndarray, kind: str) -> np.ndarray:
    """Read strings as numbers or as ISO times, or raise ``ValueError``."""
    gaps = (text == _MISSING) | (text == "")
    if kind == "number":
        return np.where(gaps, "nan", text).astype(np.float64)
    with warnings.catch_warnings(action="ignore"):  # that time zones are converted to UTC
        return _read_array(np.where(gaps, "NaT", text).astype("datetime64[us]"))[0]


def _parses(value: str, kind: str) -> bool:
    try:
        _parse(np.array([value], dtype=object), kind)
    except ValueError:
        return False
    return True
