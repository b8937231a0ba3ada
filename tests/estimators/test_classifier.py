import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

from gpytorch_dignet import DigitalNetGPClassifier
from tests.reference import blobs, wave

INFERENCES = pytest.mark.parametrize("inference", ["variational", "laplace", "dirichlet"])


def noisy_labels(n):
    x = torch.rand(n, 2)
    chances = (4 * wave(x)).sigmoid()
    return x, chances.bernoulli().long(), chances.numpy()


@INFERENCES
def test_three_easy_classes(inference):
    (x, labels), (test_x, test_labels) = blobs(600), blobs(300)
    model = DigitalNetGPClassifier(inference).fit(x, labels)
    assert model.score(test_x, test_labels) > 0.95
    assert log_loss(test_labels, model.predict_proba(test_x)) < 0.05
    np.testing.assert_allclose(model.predict_proba([[1e4, 1e4]]), [[1 / 3] * 3], atol=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"link": "probit"},
        {"link": "softmax"},
        {"inference": "laplace"},
        {"inference": "dirichlet"},
    ],
)
def test_recovers_the_true_probabilities(options):
    (x, labels, _), (test_x, _, chances) = noisy_labels(3000), noisy_labels(500)
    found = DigitalNetGPClassifier(**options).fit(x, labels).predict_proba(test_x)[:, 1]
    assert np.abs(found - chances).mean() < 0.05


@INFERENCES
def test_the_latent_variance_is_several_times_larger_far_from_the_data(inference):
    x, labels = blobs(1000, classes=2, spread=2.5)
    mean, variance = (
        DigitalNetGPClassifier(inference)
        .fit(x, labels)
        .latent_mean_and_variance([[0, 0], [30, 30], [-3, 0]])
    )
    assert (variance[1] > 4 * variance[0]).all()
    assert mean[2] > 0 if mean.ndim == 1 else mean[2, 1] > mean[2, 0]


@INFERENCES
def test_separable_data_give_sharp_probabilities(inference):
    x = torch.rand(4000, 2)
    labels = x.sum(1) > 1
    model = DigitalNetGPClassifier(inference).fit(x[:3000], labels[:3000])
    assert log_loss(labels[3000:], model.predict_proba(x[3000:])) < 0.04


@pytest.mark.parametrize("names", [[False, True], [1, -1], ["yes", "no"], [9.0, 2.0]])
def test_the_spelling_of_labels_changes_nothing(names):
    x, labels, _ = noisy_labels(200)
    plain, spelled = (DigitalNetGPClassifier().fit(x, y) for y in (labels, np.array(names)[labels]))
    np.testing.assert_allclose(
        spelled.predict_proba(x)[:, np.argsort(np.argsort(names))],
        plain.predict_proba(x),
        atol=1e-6,
    )
    assert np.array_equal(spelled.predict(x), np.array(names)[plain.predict(x)])


def test_class_weights_are_sample_weights_and_shift_the_odds():
    x, labels, _ = noisy_labels(500)
    by_class = DigitalNetGPClassifier(class_weight={0: 1, 1: 3}).fit(x, labels).predict_proba(x)
    np.testing.assert_allclose(
        DigitalNetGPClassifier().fit(x, labels, 1 + 2 * labels).predict_proba(x), by_class
    )
    assert by_class[:, 1].mean() > labels.float().mean() + 0.05


@INFERENCES
def test_adding_rows_of_one_class_keeps_all_columns(inference):
    model, new = DigitalNetGPClassifier(inference).fit(*blobs(90)), 0.1 * torch.randn(5, 2)
    before = model.predict_proba([[0, 0]])
    after = model.partial_fit(new, [2] * 5).predict_proba([[0, 0]])
    assert after.shape == (1, 3) and after[0, 2] > max(0.6, before[0, 2])
    with pytest.raises(ValueError, match="new"):
        model.partial_fit(new, [7] * 5)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1] * 600, "one class"),
        (np.linspace(0, 1, 600), "continuous"),
        (np.eye(3).repeat(200, 0), "1d array"),
        (np.arange(600) // 2, "limit is 256"),
    ],
)
def test_refuses_what_are_not_classes(labels, message):
    with pytest.raises(ValueError, match=message):
        DigitalNetGPClassifier().fit(torch.rand(600, 2), labels)


def test_a_class_whose_weight_is_lost_in_rounding_counts_as_weightless():
    x, labels = blobs(300)
    found, expected = (
        DigitalNetGPClassifier().fit(x, labels, np.where(labels == 1, weight, 1)).predict_proba(x)
        for weight in (1e-20, 0)
    )
    np.testing.assert_array_equal(found, expected)
