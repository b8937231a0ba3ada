import pytest
import torch

from gpytorch_dignet.likelihoods.links import Logistic, Probit, Softmax

LINKS = pytest.mark.parametrize(
    ("link", "classes"), [(Logistic(), 2), (Probit(), 2), (Softmax(), 4)]
)


@LINKS
def test_derivatives_match_autograd(link, classes):
    latent = (8 * torch.randn(30, link.num_latents(classes))).double().requires_grad_()
    counts = torch.rand(30, classes).double()
    hessian = torch.autograd.functional.hessian(
        lambda f: link.log_likelihood(f, counts), latent
    ).sum(2)
    (gradient,) = torch.autograd.grad(link.log_likelihood(latent, counts), latent)
    root = link.curvature_root(latent, counts)
    torch.testing.assert_close(
        link.derivatives(latent, counts), (gradient, -hessian.diagonal(dim1=1, dim2=2))
    )
    torch.testing.assert_close(root @ root.mT, -hessian)


@LINKS
@pytest.mark.parametrize("variance", [0.0, 1.0, 400.0])
def test_probabilities_integrate_over_the_variance(link, classes, variance):
    mean = 3 * torch.randn(6, link.num_latents(classes)).double()
    samples = mean + variance**0.5 * torch.randn(400_000, *mean.shape)
    found = link.probabilities(mean, torch.full_like(mean, variance))
    expected = link.log_probabilities(samples).exp().mean(0)
    torch.testing.assert_close(found, expected, atol=0.003 if classes == 2 else 0.02, rtol=0)
    torch.testing.assert_close(found.sum(1), torch.ones(6).double())
