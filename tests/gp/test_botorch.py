"""A step of Bayesian optimisation, with and without pairkit."""

import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gp_models import STOCK, data
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, accelerate


def fitted(x, y, mll_class):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(mll_class(model.likelihood, model))
    return model


@pytest.mark.parametrize("outputs", [1, 2])
def test_fit(outputs):
    x, y = data(20, 2)
    y = torch.stack([y, (4 * x).cos().sum(-1)], -1)[:, :outputs]
    with accelerate():
        ours = fitted(x, y, ExactMarginalLogLikelihood)
    assert_close(ours.state_dict(), fitted(x, y, STOCK).state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Optimization failed")
def test_acquisition():
    x, y = data(20, 2)
    model = SingleTaskGP(x, y.unsqueeze(-1))
    acquisition, bounds = qLogExpectedImprovement(model, y.max()), torch.tensor([[0, 0], [1, 1]], dtype=x.dtype)
    candidates = torch.rand(7, 5, 2, dtype=x.dtype, requires_grad=True)

    def scored():
        model.train().eval()  # drops the caches
        value = acquisition(candidates)
        return value, torch.autograd.grad(value.sum(), candidates)

    with accelerate():
        ours = scored()
        best, value = optimize_acqf(acquisition, bounds, q=5, num_restarts=2, raw_samples=16, options={"maxiter": 10})
    assert_close(ours, scored())
    assert_close(value, acquisition(best)[0])
