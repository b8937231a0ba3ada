import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from gpytorch_dignet import GaussianBasis, GaussianGenerativeClassifier, NewtonLogisticRegression


def overlapping(classes, n=600):
    rng, labels = np.random.default_rng(0), np.arange(n) ** 2 % 7 % classes
    return rng.normal(size=(classes, 3))[labels] + rng.normal(size=(n, 3)) @ (
        np.eye(3) + 0.3
    ), labels


@pytest.mark.parametrize("classes", [2, 3])
def test_the_generative_classifier_is_lda(classes):
    x, labels = overlapping(classes)
    ours, theirs = (
        GaussianGenerativeClassifier().fit(x, labels),
        LinearDiscriminantAnalysis("lsqr").fit(x, labels),
    )
    for name in ("priors_", "means_", "covariance_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-12)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-10)
    densities = np.stack(
        [multivariate_normal(mean, ours.covariance_).pdf(x) for mean in ours.means_], 1
    )
    np.testing.assert_allclose(np.exp(ours.class_log_densities(x)), densities)
    np.testing.assert_allclose(np.exp(ours.score_samples(x)), densities @ ours.priors_)


def test_samples_refit_to_the_same_model():
    model = GaussianGenerativeClassifier().fit(*overlapping(3))
    again = GaussianGenerativeClassifier().fit(*model.sample(200_000))
    for name in ("priors_", "means_", "covariance_"):
        np.testing.assert_allclose(getattr(again, name), getattr(model, name), atol=0.03)


@pytest.mark.parametrize("classes", [2, 3])
def test_newton_reaches_unpenalised_logistic_regression(classes):
    x, labels = overlapping(classes)
    ours = NewtonLogisticRegression().fit(x, labels)
    theirs = LogisticRegression(C=np.inf, tol=1e-12, max_iter=10_000).fit(x, labels)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-6)
    assert not ours.separable_ and ours.n_iter_ < 10 and (np.diff(ours.error_history_) < 1e-9).all()


def test_separable_blobs_follow_irls_and_are_reported():
    rng = np.random.default_rng(1)
    centres = np.array([[0, 0], [1, 1], [0, 0], [-1, -1]] * 25)
    x, labels = centres + 0.2 * rng.normal(size=(100, 2)), centres[:, 0] == 0
    basis = GaussianBasis([[1, 1], [0, 0]], 0.25)
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = NewtonLogisticRegression(basis).fit(x, labels)
    design = np.c_[np.ones(100), *(multivariate_normal(c, 0.25).pdf(x) for c in basis.centres)]
    weights = np.zeros(3)
    for found in model.weights_history_[1:4, 0]:
        p = 1 / (1 + np.exp(-design @ weights))
        weights = weights + np.linalg.solve(
            design.T * p * (1 - p) @ design, design.T @ (labels - p)
        )
        np.testing.assert_allclose(found, weights)
    assert model.separable_ and model.score(x, labels) == 1 and model.predict_proba(x).min() > 0


def test_partial_separation_is_reported():
    x, labels = np.array([[0.0], [1], [1], [1], [2]]), [0, 0, 1, 1, 1]
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = NewtonLogisticRegression().fit(x, labels)
    np.testing.assert_allclose(model.predict_proba(x)[:, 1], [0, 2 / 3, 2 / 3, 2 / 3, 1], atol=1e-6)


@pytest.mark.parametrize("model", [GaussianGenerativeClassifier, NewtonLogisticRegression])
def test_units_and_redundant_columns_change_nothing(model):
    x, labels = overlapping(3)
    messy = np.c_[x * [1e-8, 1, 1e8] + [0, 1e6, 0], x[:, 0], np.full(len(x), 0.1)]
    found = model().fit(messy, np.array(["a", "b", "c"])[labels]).predict_proba(messy)
    np.testing.assert_allclose(found, model().fit(x, labels).predict_proba(x), atol=1e-7)
