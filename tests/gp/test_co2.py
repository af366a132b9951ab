"""The textbook model of the CO2 at Mauna Loa, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2
from torch.testing import assert_close

import pairkit as pk

NOISE = 0.19**2
# Ours, in the order of scikit-learn's theta.
NAMES = """scale_0 lengthscale_0  scale_1 lengthscale_1 lengthscale_2 period_0
scale_2 alpha_0 lengthscale_3  scale_3 lengthscale_4"""


@pytest.fixture(scope="module")
def fitted():
    readings = co2.load_pandas().data.co2.dropna()
    x = (readings.index.year + (readings.index.day_of_year - 1) / 365.25).to_numpy()[:, None]
    y = readings.to_numpy() - readings.mean()
    ours = pk.Learnable(
        66.0**2 * pk.RBF(67.0)
        + 2.4**2 * pk.RBF(90.0) * pk.Periodic(1.3, period=1.0)
        + 0.66**2 * pk.RationalQuadratic(1.2, alpha=0.78)
        + 0.18**2 * pk.RBF(0.134)
    ).double()
    theirs = 1 * kernels.RBF() + 1 * kernels.RBF() * kernels.ExpSineSquared() + 1 * kernels.RationalQuadratic()
    theirs += 1 * kernels.RBF()
    parameters = [ours.get_parameter(f"log_{name}") for name in NAMES.split()]
    theirs.theta = np.array([parameter.item() for parameter in parameters])
    assert len(x) == 2225 and len(parameters) == len(list(ours.parameters()))
    return x, y, ours, parameters, GaussianProcessRegressor(theirs, alpha=NOISE, optimizer=None).fit(x, y)


def test_likelihood_and_gradients(fitted):
    x, y, kernel, parameters, peer = fitted
    value, gradient = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    ours = pk.gp_log_likelihood(x, y, kernel, NOISE)
    # The matrix's condition number is 3e8.
    assert_close(ours.item(), value, rtol=1e-8, atol=0)
    assert_close(torch.stack(torch.autograd.grad(ours, parameters)), torch.tensor(gradient), rtol=1e-6, atol=1e-5)


def test_mean_and_variance(fitted):
    x, y, kernel, _, peer = fitted
    new = np.linspace(1955, 2030, 1500)[:, None]
    mean, deviation = map(torch.tensor, peer.predict(new, return_std=True))
    ours = pk.gp_posterior(x, y, kernel, NOISE).predict(new)
    assert_close(ours[0], mean, rtol=0, atol=1e-6)
    assert_close(ours[1], deviation.square(), rtol=1e-7, atol=0)


def test_iterative_solve(fitted):
    x, y, kernel, _, peer = fitted
    assert_close(pk.kernel_solve(x, y, kernel, NOISE, tol=1e-8), torch.tensor(peer.alpha_), rtol=0, atol=1e-4)
