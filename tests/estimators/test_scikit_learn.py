import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_dignet import (
    DigitalNetGPClassifier,
    DigitalNetGPRegressor,
    GaussianGenerativeClassifier,
    NewtonLogisticRegression,
)
from tests.reference import blobs


@pytest.mark.filterwarnings("ignore:The classes are separable")
@parametrize_with_checks(
    [
        DigitalNetGPRegressor(),
        DigitalNetGPClassifier(),
        GaussianGenerativeClassifier(),
        NewtonLogisticRegression(),
    ]
)
def test_passes_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_parallel_cross_validation_equals_serial(backend):
    from joblib import parallel_config

    x, labels = (part.numpy() for part in blobs(1500, spread=2))
    serial = cross_val_score(DigitalNetGPRegressor(), x, labels, cv=2)
    with parallel_config(backend):
        np.testing.assert_allclose(
            cross_val_score(DigitalNetGPRegressor(), x, labels, cv=2, n_jobs=2), serial, atol=0.01
        )


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), DigitalNetGPClassifier())
    grid = {"digitalnetgpclassifier__inference": ["variational", "dirichlet"]}
    assert (
        GridSearchCV(pipeline, grid, cv=2).fit(*(part.numpy() for part in blobs(120))).best_score_
        > 0.95
    )
