"""An exact GP as users write it."""

import gpytorch
import torch
from gpytorch.kernels import PeriodicKernel, RBFKernel, RQKernel, ScaleKernel

STOCK = gpytorch.mlls.ExactMarginalLogLikelihood


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), kernel
        self.to(x.dtype)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def mauna_loa():
    trend, seasons, irregularities, weather = RBFKernel(), RBFKernel() * PeriodicKernel(), RQKernel(), RBFKernel()
    return ScaleKernel(trend) + ScaleKernel(seasons) + ScaleKernel(irregularities) + ScaleKernel(weather)


def data(*shape, dtype=torch.float64):
    x = torch.rand(shape, dtype=dtype)
    return x, (3 * x).sin().sum(-1) + 0.1 * torch.randn(shape[:-1], dtype=dtype)


def scrambled(module):
    """Equal parameters would hide a mix-up between them."""
    for parameter in module.parameters():
        parameter.data.uniform_(-1, 1)
    return module


def value_and_gradients(model, mll_class=STOCK):
    value = mll_class(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    return value, *torch.autograd.grad(value.sum(), list(model.parameters()), materialize_grads=True)


def predictions(model, x):
    posterior = model.eval()(x)
    result = posterior.mean.detach(), posterior.variance.detach()
    model.train()
    return result
