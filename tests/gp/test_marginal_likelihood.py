"""The likelihood class against GPyTorch's, in float64."""

import math
import warnings

import gpytorch
import pytest
import torch
from gp_models import STOCK, Model, data, mauna_loa, scrambled, value_and_gradients
from gpytorch import kernels, likelihoods, priors
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.utils.errors import NanError, NotPSDError
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, accelerate
from pairkit.packed import _layout


@pytest.fixture(autouse=True, params=[_layout.PANEL, 1], ids=["one panel", "several panels"])
def _panels(request, monkeypatch):
    monkeypatch.setattr(_layout, "PANEL", request.param)


class OwnRQ(kernels.RQKernel):
    """A subclass is not translated, so its dense matrix is built."""


TWO = torch.Size([2])
FUSED = {
    "RBF": kernels.RBFKernel,
    "priors": lambda: kernels.ScaleKernel(
        kernels.MaternKernel(ard_num_dims=3, lengthscale_prior=priors.GammaPrior(3, 6)),
        outputscale_prior=priors.GammaPrior(2, 0.15),
    ),
    "active_dims": lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2, active_dims=[2, 0])),
    "batch": lambda: kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=3, batch_shape=TWO), batch_shape=TWO),
    "sum": lambda: (
        kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=3) + kernels.MaternKernel()) + kernels.RBFKernel()
    ),
    "sum over dimensions": lambda: kernels.RBFKernel(active_dims=[0]) + kernels.MaternKernel(active_dims=[1, 2]),
    "product": lambda: kernels.ScaleKernel(kernels.PeriodicKernel() * kernels.RBFKernel()),
    "with low rank": lambda: kernels.RQKernel(batch_shape=TWO) + kernels.LinearKernel(),
}
DENSE = {
    "other kernel": lambda: kernels.ScaleKernel(kernels.PiecewisePolynomialKernel()),
    "other factor": lambda: kernels.PiecewisePolynomialKernel() * kernels.RBFKernel(),
    "other with low rank": lambda: kernels.RQKernel(batch_shape=TWO) + kernels.LinearKernel(ard_num_dims=3),
}


def assert_agrees(model):
    assert_close(value_and_gradients(model, ExactMarginalLogLikelihood), value_and_gradients(model))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("name", [*FUSED, *DENSE])
def test_agrees_with_stock(name, batch, monkeypatch):
    model = scrambled(Model(*data(*batch, 15, 3), {**FUSED, **DENSE}[name]()))
    expected = value_and_gradients(model)
    monkeypatch.delattr(MultivariateNormal, "log_prob")
    monkeypatch.delattr(torch.distributions.MultivariateNormal, "log_prob")
    if name in FUSED:
        monkeypatch.delattr(kernels.Kernel, "covar_dist")
    assert_close(value_and_gradients(model, ExactMarginalLogLikelihood), expected)


@pytest.mark.parametrize("make", [kernels.RBFKernel, mauna_loa, OwnRQ])
def test_points_targets_and_second_derivatives(make):
    x, y = (tensor.requires_grad_() for tensor in data(7, 2))
    model = Model(x, y, make())

    def derivatives(mll_class):
        inputs = [x, y, *model.parameters()]
        first = torch.autograd.grad(mll_class(model.likelihood, model)(model(x), y), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    with accelerate():
        assert_close(derivatives(ExactMarginalLogLikelihood), derivatives(STOCK))


@pytest.mark.parametrize(
    "make",
    [
        lambda: likelihoods.FixedNoiseGaussianLikelihood(torch.rand(9) + 0.1, learn_additional_noise=True),
        lambda: likelihoods.GaussianLikelihood(noise_prior=priors.GammaPrior(1, 1), batch_shape=TWO),
    ],
)
@pytest.mark.parametrize("kernel", [kernels.RBFKernel, OwnRQ])
def test_other_likelihoods(make, kernel):
    assert_agrees(scrambled(Model(*data(2, 9, 2), kernel(), make())))


def test_added_loss_terms_and_low_rank():
    (x, y), likelihood = data(12, 2), likelihoods.GaussianLikelihood()
    assert_agrees(Model(x, y, kernels.InducingPointKernel(kernels.RBFKernel(), x[:3].clone(), likelihood), likelihood))


@pytest.mark.parametrize("make", [kernels.RBFKernelGrad, lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 3)])
def test_several_tasks(make):
    class Multitask(Model):
        def forward(self, x):
            return MultitaskMultivariateNormal(self.mean(x).unsqueeze(-1).expand(-1, 3), self.kernel(x))

    y = torch.randn(6, 3, dtype=torch.float64)
    assert_agrees(Multitask(data(6, 2)[0], y, make(), likelihoods.MultitaskGaussianLikelihood(3)))


def test_missing_targets():
    x, y = data(8, 2)
    y[3] = math.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        assert_agrees(Model(x, y, kernels.RBFKernel()))


def test_exact_beyond_the_cholesky_size():
    model = Model(*data(30, 2), OwnRQ())
    expected = value_and_gradients(model)
    with gpytorch.settings.max_cholesky_size(0):
        assert_close(value_and_gradients(model, ExactMarginalLogLikelihood), expected)


def with_smallest_eigenvalues(mll_class, values):
    likelihood = likelihoods.GaussianLikelihood().double()
    diagonal = torch.tensor([[1.0, value] for value in values], dtype=torch.float64) - likelihood.noise.detach()
    prior = MultivariateNormal(torch.zeros_like(diagonal), to_linear_operator(diagonal.diag_embed()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        value = mll_class(likelihood, gpytorch.models.ExactGP(None, None, likelihood))(prior, prior.mean + 1e-4)
    return value, [(warning.category, str(warning.message)) for warning in caught]


def test_jitter():
    values = [1e-7, -5e-9, -5e-7]
    ours, expected = (with_smallest_eigenvalues(cls, values) for cls in (ExactMarginalLogLikelihood, STOCK))
    assert_close(ours[0], expected[0])
    assert ours[1] == expected[1]
    assert len(ours[1]) == 3
    with pytest.raises(NotPSDError, match=r"up to 1\.0e-06"):
        with_smallest_eigenvalues(ExactMarginalLogLikelihood, [1, -1e-5])


@pytest.mark.parametrize("name", ["kernel.raw_lengthscale", "likelihood.noise_covar.raw_noise"])
def test_nan_parameter_raises_what_optimisers_catch(name):
    model = Model(*data(5, 1), kernels.RBFKernel())
    model.get_parameter(name).data.fill_(math.nan)
    with accelerate(), pytest.raises(NanError):
        value_and_gradients(model, ExactMarginalLogLikelihood)
