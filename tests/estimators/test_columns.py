"""Data as users hold them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.metrics import r2_score

from gpytorch_dignet import DigitalNetGPRegressor


def predict(x, y, test_x=None):
    return np.array(
        DigitalNetGPRegressor().fit(x, y).predict(x if test_x is None else test_x, return_std=True)
    )


@pytest.fixture(scope="module", params=[2, 4])
def clean(request):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 1000, (120, request.param)).astype(float)
    y = np.sin(x[:, 0] / 200) + x[:, 1] / 1000 + 0.1 * rng.normal(size=120)
    return x, y, predict(x, y)


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
        lambda x: x.astype(np.int16),
        lambda x: x.astype(str),
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype("Int64"),
        pl.DataFrame,
        lambda x: x[:, ::-1],
        lambda x: np.c_[x, np.ones(len(x)), x[:, 0], np.full(len(x), np.nan)],
        lambda x: x * 2.0**-30 + 1,
        lambda x: pd.DataFrame(x).apply(lambda column: pd.to_datetime(column, unit="D", utc=True)),
    ],
)
def test_other_containers_types_units_and_redundant_columns_change_nothing(clean, hold):
    x, y, expected = clean
    np.testing.assert_allclose(predict(hold(x), y), expected, atol=2e-3)


def test_row_order_repeated_rows_and_the_units_of_y_change_nothing(clean):
    x, y, expected = clean
    np.testing.assert_allclose(
        predict(np.r_[x[::-1], x], np.r_[y[::-1], y], x), expected, atol=2e-3
    )
    np.testing.assert_allclose(
        (predict(x, 1e9 * y + 1e12) - [[1e12], [0]]) / 1e9, expected, atol=2e-3
    )


def mixed(n, seed=0):
    rng = np.random.default_rng(seed)
    effects, colour, shop = (
        np.random.default_rng(1).normal(size=40),
        rng.integers(5, size=n),
        rng.integers(40, size=n),
    )
    size, day, gap = rng.lognormal(0, 4, n), rng.integers(365, size=n), rng.random(n) < 0.2
    frame = pd.DataFrame(
        {
            "colour": pd.Categorical(np.array(["red", "green", "blue", "$x^2$", "nan"])[colour]),
            "shop": [f"shop {k}" for k in shop],
            "size": np.where(gap, np.nan, size),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "open": day % 2 == 0,
        }
    )
    return frame, effects[colour] + effects[shop] + np.where(gap, 2, np.log(size) / 4) + np.sin(
        day / 40
    ) + day % 2


@pytest.fixture(scope="module")
def mixed_model():
    return DigitalNetGPRegressor().fit(*mixed(3000))


def test_learns_from_categories_dates_gaps_and_heavy_tails(mixed_model):
    frame, truth = mixed(500, seed=2)
    assert r2_score(truth, mixed_model.predict(frame)) > 0.97


def test_columns_are_matched_by_name_in_pandas_and_polars(mixed_model):
    frame = mixed(50, seed=2)[0]
    expected, reordered = mixed_model.predict(frame), frame[frame.columns[::-1]].assign(extra=1)
    assert np.array_equal(mixed_model.predict(reordered), expected)
    assert np.array_equal(mixed_model.predict(pl.DataFrame(reordered.to_dict("list"))), expected)
    with pytest.raises(ValueError, match="lacks the columns \\['shop'\\]"):
        mixed_model.predict(frame.drop(columns="shop"))
    with pytest.raises(ValueError, match="'size' should hold numbers"):
        mixed_model.predict(frame.assign(size="large"))


def test_an_unseen_category_is_less_certain(mixed_model):
    frame = mixed(50, seed=2)[0]
    known, unseen = (
        mixed_model.predict(f, return_std=True)[1] for f in (frame, frame.assign(colour="pink"))
    )
    assert np.median(unseen / known) > 2


def test_the_spelling_of_categories_changes_nothing():
    frame, y = mixed(200)
    renamed = frame.assign(
        colour=frame.colour.cat.rename_categories([5, 3, 9, 1, 2]), shop=frame.shop.str[::-1]
    )
    np.testing.assert_allclose(predict(renamed, y), predict(frame, y), atol=1e-6)


def test_numbers_and_dates_that_arrive_as_text_are_read():
    frame, y = mixed(200)
    text = frame.assign(size=frame["size"].map(repr), day=frame.day.dt.strftime("%Y-%m-%d"))
    np.testing.assert_allclose(predict(text, y), predict(frame, y), atol=1e-6)
    text.loc[7, "size"] = "1,5"
    with pytest.raises(ValueError, match="'size' should hold numbers, but has the category '1,5'"):
        predict(text, y)


def test_refuses_too_many_columns():
    with pytest.raises(ValueError, match="limit is 2000"):
        DigitalNetGPRegressor().fit(np.zeros((3, 2001)), np.zeros(3))
