import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from gpytorch_dignet import DigitalNetLaplaceGP, settings
from tests.reference import adam, assert_posterior_close, blobs, dense_kernel, small_kernel, wave

LINKS = pytest.mark.parametrize(
    ("link", "classes"), [("logistic", 2), ("probit", 2), ("softmax", 3)]
)


def build(n, link, classes, scale=4.0):
    x = torch.rand(n, 2, dtype=torch.float64)
    labels = (wave(x) + 0.5 * torch.randn(n)).argsort().argsort() * classes // n
    model = DigitalNetLaplaceGP(x, labels, ScaleKernel(small_kernel()), link=link)
    model.covar_module.outputscale = scale
    return model


def dense_laplace(model, test_x):
    """Newton's method with automatic derivatives, on the explicit matrices."""
    n, count = len(model.train_x), model.num_latents
    joint = torch.kron(
        dense_kernel(model.covar_module, torch.cat([model.train_x, test_x])),
        torch.eye(count).double(),
    )
    size, labels = n * count, model.counts.double()
    prior, cross, identity = joint[:size, :size], joint[:size, size:], torch.eye(size).double()

    def row_likelihood(f, label):
        return label @ model.link.log_probabilities(f)

    latent = torch.zeros(n, count).double()
    for _ in range(12):
        gradient = torch.vmap(torch.func.grad(row_likelihood))(latent, labels).flatten()
        curvature = -torch.block_diag(
            *torch.vmap(torch.func.jacrev(torch.func.grad(row_likelihood)))(latent, labels)
        )
        matrix = identity + curvature @ prior
        a = torch.linalg.solve(matrix, curvature @ latent.flatten() + gradient)
        latent = (prior @ a).view(n, count)
    value = (
        torch.vmap(row_likelihood)(latent, labels).sum()
        - (a @ latent.flatten() + matrix.logdet()) / 2
    )
    covariance = joint[size:, size:] - cross.T @ torch.linalg.solve(matrix, curvature @ cross)
    return value / n, cross.T @ a, covariance.diag()


@LINKS
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_matches_a_dense_laplace(link, classes):
    model, test_x = build(60, link, classes), torch.rand(20, 2).double()
    value, latent = model.log_marginal_likelihood(), model.eval()(test_x)
    torch.testing.assert_close(
        (value, latent.mean.flatten(), latent.variance.flatten()), dense_laplace(model, test_x)
    )


@LINKS
def test_the_iterative_path_matches_the_dense_one(link, classes):
    model, test_x = build(900, link, classes), torch.rand(200, 2).double()

    def evaluate():
        value = model.train().log_marginal_likelihood()
        latent = model.eval()(test_x)
        return (
            value,
            torch.autograd.grad(value, list(model.parameters())),
            latent.mean,
            latent.variance,
        )

    with settings.num_posterior_draws(256):
        found = evaluate()
    with gpytorch.settings.max_cholesky_size(3000):
        expected = evaluate()
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-3, rtol=0)
    assert_posterior_close(*found[2:], *expected[2:])


@LINKS
@pytest.mark.parametrize("scale", [0.01, 0.3, 3.0, 30.0, 1000.0])
def test_the_gradient_matches_central_differences(link, classes, scale):
    model = build(40, link, classes, scale)
    parameters = list(model.parameters())
    start, found = (
        torch.nn.utils.parameters_to_vector(parameters).detach(),
        torch.autograd.grad(model.log_marginal_likelihood(), parameters),
    )

    def at(vector):
        torch.nn.utils.vector_to_parameters(vector, parameters)
        with torch.no_grad():
            return model.log_marginal_likelihood()

    directions = torch.randn(3, len(start)).double()
    expected = torch.stack(
        [(at(start + 1e-4 * v) - at(start - 1e-4 * v)) / 2e-4 for v in directions]
    )
    torch.testing.assert_close(
        directions @ torch.nn.utils.parameters_to_vector(found), expected, atol=1e-7, rtol=1e-5
    )


def test_three_easy_classes_with_all_defaults():
    (x, labels), (test_x, test_labels) = blobs(600), blobs(300)
    model = DigitalNetLaplaceGP(x, labels)
    losses = adam(model.parameters(), model.loss, 3)
    probabilities = model.eval().predict_proba(test_x)
    assert losses[-1] < losses[0]
    assert (probabilities.argmax(1) == test_labels).float().mean() > 0.95
    assert probabilities.amax(1).median() > 0.85
    torch.testing.assert_close(probabilities.sum(1), torch.ones(300))


def test_more_training_does_not_ruin_separable_data():
    x, labels = blobs(200, classes=2)
    model, losses = DigitalNetLaplaceGP(x, labels, small_kernel(bounds=[(-6, 6)] * 2)), []
    for steps in (20, 100):
        adam(model.train().parameters(), model.loss, steps, rate=0.3)
        losses.append(-model.eval().predict_proba(x)[torch.arange(200), labels].log().mean())
    assert losses[1] < min(0.15, 1.5 * losses[0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1] * 6, "one class"),
        ([2, 5, 9] * 2, "return_inverse"),
        (torch.eye(2).repeat(3, 1), "argmax"),
        ([0.5, 1.5] * 3, "Labels must be"),
        ([0, 1], "2 labels for 6"),
    ],
)
def test_refuses_other_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        DigitalNetLaplaceGP(torch.rand(6, 2), torch.as_tensor(labels), small_kernel())
