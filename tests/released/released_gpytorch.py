"""The same as `released_objects`, for GPyTorch. Stored pickles name this module and `Model`."""

import gpytorch
import torch
from gpytorch import kernels
from released_objects import X, Y

from pairkit.gpytorch import ExactMarginalLogLikelihood, MatrixFreeKernel, accelerate


class Model(gpytorch.models.ExactGP):
    def __init__(self, kernel):
        super().__init__(X, X.sum(-1), gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernels.ScaleKernel(kernel)
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def _matern():
    return kernels.MaternKernel(1.5, ard_num_dims=3).double().initialize(lengthscale=torch.tensor([0.5, 1.0, 2.0]))


def objects():
    model = Model(MatrixFreeKernel(_matern()))
    with accelerate():
        accelerated = Model(_matern())
        accelerated(X).covariance_matrix.sum().backward()
    with torch.no_grad():
        matrix = MatrixFreeKernel(_matern())(X, Y).evaluate_kernel()
    return {
        "MatrixFreeKernel": MatrixFreeKernel(_matern()),
        "MatrixFreeKernel's matrix": matrix,
        "ExactMarginalLogLikelihood": ExactMarginalLogLikelihood(model.likelihood, model),
        "model after accelerate": accelerated,
    }


def behaviour(thing):
    if isinstance(thing, MatrixFreeKernel):
        return {"product": thing(X, Y) @ Y, "state": " ".join(thing.state_dict())}
    if isinstance(thing, ExactMarginalLogLikelihood):
        value = thing(thing.model(X), X.sum(-1))
        gradients = torch.autograd.grad(value, list(thing.parameters()))
        return {"value": value, "gradients": torch.cat([gradient.flatten() for gradient in gradients])}
    if isinstance(thing, Model):
        with accelerate():
            posterior = thing.eval()(Y)
            return {"mean": posterior.mean, "variance": posterior.variance}
    return {"product": thing @ Y, "dense": thing.to_dense()}
