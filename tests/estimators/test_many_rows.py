"""The paths for more rows than the sample holds, with the sample made small."""

import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dignet import ConvergenceError, DigitalNetGPClassifier, DigitalNetGPRegressor
from gpytorch_dignet.data import cells, source, spool, training_set
from gpytorch_dignet.data.rows import Rows
from gpytorch_dignet.solver import weight_space
from gpytorch_dignet.solver.ranks import Ranks
from tests.reference import dense_kernel, dense_posterior


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(training_set, "SAMPLE_ROWS", 700)
    monkeypatch.setattr(source, "CHUNK_ROWS", 900)
    monkeypatch.setattr(weight_space, "BATCH_ROWS", 1024)
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 10_000)


def sample(n, d, noise=0.2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((n, d))
    truth = np.sin(6 * x[:, 0]) * np.cos(4 * x[:, -1])
    return x, truth + noise * rng.normal(size=n), truth


def assert_is_the_dense_posterior(regressor, test_x, num_rows, variance_error=0.12):
    model, surface = regressor.to_gpytorch(), regressor.surfaces_[0]
    assert len(model.train_targets) == num_rows
    both = torch.cat([*model.train_inputs, regressor.encoder_(regressor._read(test_x))])
    _, mean, covariance = dense_posterior(
        dense_kernel(model.covar_module, both), model.likelihood.noise, model.train_targets
    )
    found, std = regressor.predict(test_x, return_std=True, include_noise=False)
    true_std = surface.scale * covariance.diag().sqrt().numpy()
    assert np.std((found - surface.offset - surface.scale * mean.numpy()) / true_std) < 0.2
    assert abs(np.mean(std**2 / true_std**2) - 1) < variance_error


@pytest.mark.parametrize("d", [2, 4])
def test_fit_and_partial_fit_give_the_dense_posterior_of_all_rows(d, monkeypatch):
    monkeypatch.setattr(weight_space, "_NESTING_RATIO", 3)
    monkeypatch.setattr(weight_space, "_INNER_STEPS", 4)
    (x, y, _), test_x = sample(2400, d), sample(200, d, seed=1)[0]
    weights, noise = 1 + np.arange(2400) % 3, 0.05 * (np.arange(2400) % 2)
    model = DigitalNetGPRegressor(num_draws=40)
    for rows in np.split(np.arange(2400), [600, 1900]):
        model.partial_fit(x[rows], y[rows], weights[rows], noise[rows])
    assert isinstance(model._set.bulk, cells.Cells) == (d == 2)
    assert_is_the_dense_posterior(model, test_x, 2400)
    assert_is_the_dense_posterior(model.fit(x, y), test_x, 2400)


@pytest.mark.parametrize("d", [2, 4])
def test_rows_past_the_sample_improve_a_calibrated_fit(d, monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 2048)
    monkeypatch.setattr(weight_space, "_NESTING_RATIO", 100)  # nesting on so small a sample is slow
    (x, y, _), (test_x, test_y, truth) = sample(12_000, d), sample(3000, d, seed=1)
    few, many = (DigitalNetGPRegressor().fit(x[:n], y[:n]) for n in (700, 12_000))
    mean, std = many.predict(test_x, return_std=True)
    assert np.std(mean - truth) < 0.5 * np.std(few.predict(test_x) - truth)
    assert 0.93 < np.mean(abs(mean - test_y) < 1.96 * std) < 0.97


def test_pooled_rows_without_noise_do_not_take_their_slope_for_it(monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 1024)
    x, y, _ = sample(20_000, 2, noise=0)
    model = DigitalNetGPRegressor().fit(x, y)
    assert model._set.is_pooled and model.noise_variance_[0] < 0.01**2


def test_added_rows_may_extend_the_cells_but_an_outlier_does_not_coarsen_them(monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 2048)
    (x, y, _), (test_x, _, truth) = sample(6000, 2), sample(500, 2, seed=1)
    left = x[:, 0] < 0.4
    model = DigitalNetGPRegressor().fit(x[left], y[left]).partial_fit(x[~left], y[~left])
    before = np.std(model.predict(test_x) - truth)
    model.partial_fit([[-9999, -9999]], [0])
    assert before < 0.04 and np.std(model.predict(test_x) - truth) < 1.1 * before


def test_a_few_rows_added_in_a_gap_are_solved_for_in_few_passes():
    x, y, _ = sample(2400, 4)
    gap = (abs(x[:, [0, 3]] - 0.5) < 0.15).all(1)
    model = DigitalNetGPRegressor().fit(x[~gap], y[~gap])
    original = weight_space.WeightSpace._pass
    with mock.patch.object(weight_space.WeightSpace, "_pass", autospec=True) as passes:
        passes.side_effect = original
        model.partial_fit(x[gap][:8], y[gap][:8] + 2)
        warm = passes.call_count
        DigitalNetGPRegressor().fit(x[~gap], y[~gap])
    assert warm < passes.call_count - warm
    assert_is_the_dense_posterior(model, x[gap], (~gap).sum() + 8, variance_error=0.4)


def test_an_unconverged_solve_is_an_error(monkeypatch):
    monkeypatch.setattr(weight_space, "_MAX_CHECKS", 1)
    with pytest.raises(ConvergenceError, match="passes"):
        DigitalNetGPRegressor().fit(*sample(1000, 4)[:2])


@pytest.mark.parametrize(
    ("d", "classes", "inference"),
    [(2, 2, "variational"), (4, 2, "variational"), (4, 2, "laplace"), (4, 3, "dirichlet")],
)
def test_classification_matches_a_fit_in_memory(d, classes, inference, monkeypatch):
    (x, y, _), (test_x, test_y, _) = sample(3000, d), sample(2000, d, seed=1)
    labels, truth = (np.digitize(v, [0.2, -0.2][: classes - 1][::-1]) for v in (y, test_y))

    def loss(model):
        return -np.log(model.predict_proba(test_x)[np.arange(2000), truth]).mean()

    model = DigitalNetGPClassifier(inference).partial_fit(x[:800], labels[:800])
    before, after = loss(model), loss(model.partial_fit(x[800:], labels[800:]))
    monkeypatch.setattr(training_set, "SAMPLE_ROWS", 3000)
    assert after < before and after < 1.06 * loss(DigitalNetGPClassifier(inference).fit(x, labels))


@pytest.mark.parametrize("estimator", [DigitalNetGPRegressor, DigitalNetGPClassifier])
def test_loaders_memory_maps_and_pickles_give_the_same_fit(estimator, tmp_path):
    x, y, _ = sample(1500, 4)
    y, weights = (y > 0) * 1, np.arange(1500) % 4
    np.save(tmp_path / "x.npy", x)
    loader = DataLoader(TensorDataset(*map(torch.tensor, (x, y, weights))), 64)
    expected = estimator().fit(x[weights > 0], y[weights > 0], weights[weights > 0])
    for model in (
        estimator().fit(loader),
        estimator().fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, weights),
    ):
        copy = pickle.loads(pickle.dumps(model))
        assert torch.equal(copy.surfaces_[0].mean, expected.surfaces_[0].mean)


def test_memory_does_not_grow_with_mapped_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 1024)
    peaks = []
    for n in (1000, 20_000, 200_000):
        np.save(path := tmp_path / f"{n}.npy", np.column_stack(sample(n, 2)[:2]))
        rows = np.load(path, mmap_mode="r")
        tracemalloc.start()
        DigitalNetGPRegressor().fit(rows[:, :2], rows[:, 2])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 8 * 180_000


def test_what_the_sample_would_miss_is_still_seen():
    x, y, _ = sample(4000, 4)
    frame, labels = pd.DataFrame(x, columns=[*"abcd"]).assign(e=0.0), (y > 0) * 1
    frame.loc[1234, "b"], frame.loc[2345, "e"], labels[3456] = np.nan, 7.0, 2
    model = DigitalNetGPClassifier().fit(frame, labels)
    assert len(model.encoder_.kept) == 6 and model.predict_proba(frame[:5])[:, 2].all()
    frame.loc[3999, "c"] = np.inf
    with pytest.raises(ValueError, match="'c' contains infinity"):
        model.fit(frame, labels)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "0 sample|2D array"),
        ([np.ones((4, 2))], r"all be \(X, y\)"),
        ([(np.ones((4, 2)), np.ones(3))], "inconsistent"),
        ([(np.ones((4, 2)), np.ones(4)), (np.ones((4, 3)), np.ones(4))], "same columns"),
        ([(np.ones((4, 2), int), np.ones(4)), (np.ones((4, 2)) / 2, np.ones(4))], "and type"),
        ([(np.full((4, 2), "a"), np.ones(4))], "must hold numbers"),
    ],
)
def test_refuses_batches_that_do_not_fit_together(batches, message):
    with pytest.raises(ValueError, match=message):
        DigitalNetGPRegressor().fit(iter(batches))


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 6))
def test_cells_keep_the_sums_however_the_rows_are_split(seed, d, pieces):
    rng, n = np.random.default_rng(seed), 500
    x, y, weights = (torch.tensor(rng.random(shape) ** 2) for shape in ((n, d), (n, 1), n))
    rows = Rows.single(x, y, weights + 0.1, torch.zeros_like(y))
    empty = cells.Cells(rows[:0], rows[:0], np.tile([[0.0], [1.0]], d), rng.normal(size=d), Ranks())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "MAX_CELLS", 40)
        whole = empty.with_shared(rows).rows
        parts = (rows[part] for part in np.array_split(rng.permutation(n), pieces))
        torch.testing.assert_close(empty.with_own(parts).rows.tensors(), whole.tensors())
    assert 20 < len(whole) <= 40 and whole.counts.sum() == n
    torch.testing.assert_close(whole.weights @ whole.x, rows.weights @ x)
    torch.testing.assert_close(
        whole.weights @ whole.targets**2 + whole.squares.sum(0), rows.weights @ y**2
    )


def test_a_pooled_row_has_the_noise_of_its_mean():
    known, weights = torch.rand(6, 1).double() ** 4, torch.rand(6).double() + 0.1
    x, breaks = torch.eye(6).double(), np.zeros(5, bool)
    pooled = Rows.single(x, known, weights, known).pooled(breaks)
    shares = pooled.x[0]
    torch.testing.assert_close(
        pooled.known[0, 0] + 0.3 / pooled.weights[0], shares**2 @ (known[:, 0] + 0.3 / weights)
    )
