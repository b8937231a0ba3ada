import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpytorch_dignet import DigitalNetGPClassifier, DigitalNetGPRegressor
from gpytorch_dignet.estimators import storage

SAVED = Path(__file__).parent / "saved"
FRAME = pd.DataFrame({"pairs": np.random.default_rng(0).random(60), "array": ["a", None, "c"] * 20})


@pytest.fixture(scope="module")
def regressor():
    return DigitalNetGPRegressor(num_draws=8).fit(FRAME, np.c_[FRAME.pairs**2, -FRAME.pairs])


def test_a_regressor_predicts_the_same_in_a_new_process(regressor, tmp_path):
    regressor.save(tmp_path / "model")
    FRAME.to_pickle(tmp_path / "frame")
    script = """
import numpy, pandas, gpytorch_dignet
model = gpytorch_dignet.DigitalNetGPRegressor.load("model")
numpy.save("found", model.predict(pandas.read_pickle("frame"), return_std=True))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert np.array_equal(
        np.load(tmp_path / "found.npy"), regressor.predict(FRAME, return_std=True)
    )


@pytest.mark.parametrize("names", [["no", "yes"], [True, False], [7, -3]])
def test_a_classifier_keeps_its_labels_and_parameters(names, tmp_path):
    labels = np.array(names)[(FRAME.pairs > 0.5) * 1]
    model = DigitalNetGPClassifier(class_weight={names[0]: 2}, num_draws=4).fit(FRAME, labels)
    model.save(tmp_path / "model")
    loaded = DigitalNetGPClassifier.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params() and loaded.classes_.dtype == labels.dtype
    assert np.array_equal(loaded.predict_proba(FRAME), model.predict_proba(FRAME))
    with pytest.raises(ValueError, match="no training rows"):
        loaded.partial_fit(FRAME, labels)


def test_the_file_holds_no_rows(tmp_path):
    x = np.random.default_rng(0).random((1237, 2))
    DigitalNetGPRegressor(num_draws=2).fit(x, x.sum(1)).save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    with np.load(tmp_path / "model") as archive:
        assert all(1237 not in array.shape for array in archive.values())
    assert sum(value.tobytes() in content for value in x.ravel()) <= 4  # at most the ranges


def test_damaged_foreign_and_newer_files_are_refused(regressor, tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    regressor.save(path)
    with pytest.raises(ValueError, match="holds a DigitalNetGPRegressor"):
        DigitalNetGPClassifier.load(path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    np.savez(path, other=np.zeros(3))
    for content in (
        b"",
        whole[:-100],
        flipped,
        pickle.dumps(regressor.get_params()),
        path.read_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            DigitalNetGPRegressor.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        regressor.save(path)
    with pytest.raises(ValueError, match="Upgrade"):
        DigitalNetGPRegressor.load(path)


def test_a_failed_save_keeps_the_earlier_file(regressor, tmp_path, monkeypatch):
    (tmp_path / "model").write_text("earlier")

    def fail(file, **_):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="no space"):
        regressor.save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("name", "estimator", "method"),
    [
        ("regressor", DigitalNetGPRegressor, "predict"),
        ("design", DigitalNetGPRegressor, "predict"),
        ("classifier", DigitalNetGPClassifier, "predict_proba"),
    ],
)
def test_files_of_format_1_still_open(name, estimator, method):
    """Never regenerate these files: they stand for what users have saved."""
    expected = json.loads((SAVED / "format1.json").read_text())[name]
    options = {"return_std": True} if method == "predict" else {}
    found = getattr(estimator.load(SAVED / f"format1_{name}.npz"), method)(
        pd.DataFrame(expected["x"]), **options
    )
    np.testing.assert_allclose(found, expected["values"], atol=1e-5)
