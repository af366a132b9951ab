"""accelerate(likelihood=True), where GPyTorch and BoTorch make the marginal likelihood themselves."""

import math

import gpytorch
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP
from gp_models import STOCK, Model, data, mauna_loa, scrambled, value_and_gradients
from gpytorch import kernels, mlls
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, _likelihood, accelerate
from pairkit.packed._sources import KernelSource


@pytest.fixture
def evaluated(monkeypatch):
    """The kind and the order of each matrix that pairkit factorises."""
    seen, log_density = [], _likelihood.log_density

    def recording(source, residual):
        seen.append((type(source), source.n))
        return log_density(source, residual)

    monkeypatch.setattr(_likelihood, "log_density", recording)
    return seen


def botorch_list():
    torch.manual_seed(0)
    (x1, y1), (x2, y2) = data(12, 2), data(15, 2)
    product = kernels.ScaleKernel(
        kernels.RQKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3, 6), active_dims=[0])
        * kernels.MaternKernel(active_dims=[1])
    )
    product.base_kernel.kernels[0].raw_alpha.requires_grad_(False)  # has no finite optimum
    return ModelListGP(SingleTaskGP(x1, y1[:, None]), SingleTaskGP(x2, y2[:, None], covar_module=product))


def gpytorch_list():
    models = Model(*data(12, 1), mauna_loa()), Model(*data(15, 2), kernels.MaternKernel())
    return scrambled(gpytorch.models.IndependentModelList(*models))


@pytest.mark.parametrize("make", [botorch_list, gpytorch_list])
def test_values_and_gradients(make, evaluated):
    model = make()
    mll = mlls.SumMarginalLogLikelihood(model.likelihood, model)

    def run():
        value = mll(model(*model.train_inputs), model.train_targets)
        return value, torch.autograd.grad(value, [tensor for tensor in model.parameters() if tensor.requires_grad])

    expected = run()
    with accelerate():
        run()
    assert not evaluated
    with accelerate(likelihood=True):
        assert_close(run(), expected)
    assert evaluated == [(KernelSource, 12), (KernelSource, 15)]


def test_fit(evaluated):
    def fitted():
        model = botorch_list()
        fit_gpytorch_mll(mlls.SumMarginalLogLikelihood(model.likelihood, model))
        return model.state_dict()

    with accelerate(likelihood=True):
        ours = fitted()
    assert set(evaluated) == {(KernelSource, 12), (KernelSource, 15)}
    assert_close(ours, fitted(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mll_class", [STOCK, ExactMarginalLogLikelihood])
def test_falling_back_reaches_gpytorch(mll_class, evaluated):
    x, y = data(8, 2)
    y[3] = math.nan
    model = Model(x, y, kernels.RBFKernel())
    with gpytorch.settings.observation_nan_policy("mask"):
        expected = value_and_gradients(model)
        with accelerate(likelihood=True):
            assert_close(value_and_gradients(model, mll_class), expected)
    with accelerate(likelihood=True), pytest.raises(RuntimeError, match="Gaussian random variables"):
        mll_class(model.likelihood, model)(torch.distributions.Normal(0, 1), y)
    assert not evaluated


def test_a_subclass_keeps_its_own_forward(evaluated):
    model = scrambled(Model(*data(8, 2), kernels.RQKernel()))
    expected = value_and_gradients(model, mlls.LeaveOneOutPseudoLikelihood)
    with accelerate(likelihood=True):
        assert_close(value_and_gradients(model, mlls.LeaveOneOutPseudoLikelihood), expected)
    assert not evaluated
