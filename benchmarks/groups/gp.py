import contextlib
import copy
import warnings
from functools import cache, partial

import gpytorch
import torch

import pairkit as pk
from benchmarks.groups.kernels import matern_formula
from benchmarks.peers import augmented, compiled, compiled_forms, squared_matmul
from benchmarks.reference import scaled_error, with_gradients
from benchmarks.workloads import MIB, Contest, Memory, Speed
from pairkit.gpytorch import ExactMarginalLogLikelihood, MatrixFreeKernel, accelerate


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(kernel)
        self.to(x.dtype)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def data(n, d, dtype=torch.float64):
    x = torch.rand(n, d, dtype=dtype)
    return x, (3 * x).sin().sum(-1) + 0.1 * torch.randn(n, dtype=dtype)


def accelerated(call):
    def run():
        with accelerate():
            return call()

    return run


def step(model, mll_class=gpytorch.mlls.ExactMarginalLogLikelihood, cholesky_up_to=10**9):
    """The call returns the gradients of the raw parameters, joined."""
    mll = mll_class(model.likelihood, model)

    def run():
        with gpytorch.settings.max_cholesky_size(cholesky_up_to):
            value = mll(model(*model.train_inputs), model.train_targets)
            return torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()))])

    return run


def matern_and_slope(s, scale):
    """The kernel of s = 5 r², and its derivative in r²."""
    a = s.clamp(min=0).sqrt()
    decay = scale * torch.exp(-a)
    return (1 + a + s / 3) * decay, -5 / 6 * (1 + a) * decay


def likelihood_slope(matrix, y, noise):
    """The derivative of the log likelihood over n, in the kernel matrix. It adds the noise in place."""
    matrix.diagonal().add_(noise)
    # The transposes of these symmetric matrices are in LAPACK's order.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix.T)).T
    alpha = inverse @ y
    return inverse.addr_(alpha, alpha, beta=-0.5 / len(y), alpha=0.5 / len(y))


def joined_gradients(model, outputs, slopes):
    return torch.cat([g.flatten() for g in torch.autograd.grad(outputs, list(model.parameters()), slopes)])


def matern_closed_form(model):
    (x,), y, noise, scale = model.train_inputs, model.train_targets, model.likelihood.noise, model.kernel.outputscale
    z = x / model.kernel.base_kernel.lengthscale
    with torch.no_grad():
        left, right = augmented(z, z, 5)
        matrix, slope = compiled(matern_and_slope)(left @ right.T, scale.detach())
        weights = likelihood_slope(matrix, y, noise)
        of_noise = weights.diagonal().sum(0, keepdim=True)
        of_scale = (weights.flatten() @ matrix.flatten() - (noise * of_noise).sum()) / scale
        slope *= weights
        of_points = 4 * (slope.sum(1, keepdim=True) * z - slope @ z)
    return joined_gradients(model, [noise, scale, z], [of_noise, of_scale, of_points])


def rational_quadratic(z, scale, alpha):
    return scale * torch.exp(-alpha * torch.log(1 + squared_matmul(z, z) / (2 * alpha)))


def rational_quadratic_closed_form(model):
    """Autograd sees the kernel, but not the factorisation."""
    (x,), kernel, noise = model.train_inputs, model.kernel.base_kernel, model.likelihood.noise
    matrix = compiled(rational_quadratic)(x / kernel.lengthscale, model.kernel.outputscale, kernel.alpha)
    weights = likelihood_slope(matrix.detach().clone(), model.train_targets, noise.detach())
    return joined_gradients(model, [noise, matrix], [weights.diagonal().sum(0, keepdim=True), weights])


CLOSED_FORMS = {"MaternKernel": matern_closed_form, "RQKernel": rational_quadratic_closed_form}


def closed_form(model):
    return {"dense, gradient by hand": partial(CLOSED_FORMS[type(model.kernel.base_kernel).__name__], model)}


def cholesky(n):
    packed = pk.PackedSymmetric.from_kernel(data(n, 10)[0], pk.Matern(), 0.1)
    dense = packed.to_dense()
    expected = cache(lambda: torch.linalg.cholesky(dense))
    return Contest(
        packed.cholesky,
        {"torch.linalg.cholesky": lambda: torch.linalg.cholesky(dense)},
        lambda factor: scaled_error(factor if torch.is_tensor(factor) else factor.lower(), expected()),
        1e-12,
        flops=2 * n**3 / 3,
    )


def likelihood(n, d):
    x, y = data(n, d)
    model = Model(x, y, gpytorch.kernels.MaternKernel(ard_num_dims=d))
    peer = step(model)
    expected = cache(peer)

    def forward():
        kernel = model.kernel.outputscale * pk.Matern(model.kernel.base_kernel.lengthscale)
        return pk.gp_log_likelihood(x, y, kernel, model.likelihood.noise) / n

    ours = with_gradients(forward, list(model.parameters()))
    return Contest(
        lambda: torch.cat([g.flatten() for g in ours()]),
        {"GPyTorch, Cholesky": peer},
        lambda gradients: scaled_error(gradients, expected()),
        1e-9,
        closed_form(model),
        peer_tolerance=1e-6,
        flops=2 * n**3,
    )


def training_step(n, d, kernel="MaternKernel", mll_class=ExactMarginalLogLikelihood):
    model = Model(*data(n, d), getattr(gpytorch.kernels, kernel)(ard_num_dims=d))
    peer = step(model)
    expected = cache(peer)
    return Contest(
        accelerated(step(model, mll_class)),
        {"GPyTorch, Cholesky": peer},
        lambda gradients: scaled_error(gradients, expected()),
        1e-9,
        closed_form(model),
        peer_tolerance=1e-6,
        flops=2 * n**3,
    )


def conjugate_gradient_step(n, d):
    """Both are stochastic estimates, held against the exact gradient."""
    x, y = data(n, d, torch.float32)
    dense, free = (Model(x, y, wrap(gpytorch.kernels.MaternKernel())) for wrap in (lambda k: k, MatrixFreeKernel))
    expected = cache(step(dense, ExactMarginalLogLikelihood))
    return Contest(
        step(free, cholesky_up_to=0),
        {"GPyTorch, conjugate gradients": step(dense, cholesky_up_to=0)},
        lambda gradients: scaled_error(gradients, expected()),
        0.05,
    )


def rbf_formula(squared, x, y):
    return torch.exp(-squared(x, y) / 2)


def acquisition_kernel(batch, n, d, kernel):
    """What an acquisition function asks of the kernel: candidates against training points, as slices."""
    formula = {"RBFKernel": rbf_formula, "MaternKernel": matern_formula}[kernel]
    kernel = getattr(gpytorch.kernels, kernel)(ard_num_dims=d).double()
    joint = torch.rand(batch, n + 5, d, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(batch, 5, n, dtype=torch.float64)
    peer = with_gradients(lambda: kernel.forward(joint[:, n:], joint[:, :n]), (joint,), upstream)
    (expected,) = peer()
    forms = compiled_forms(formula, "matmul", lambda: (joint / kernel.lengthscale.detach()).split([n, 5], 1)[::-1])
    return Contest(
        accelerated(peer),
        {"GPyTorch": peer},
        lambda result: scaled_error(result[0], expected),
        1e-9,
        {name: with_gradients(call, (joint,), upstream) for name, call in forms.items()},
    )


@contextlib.contextmanager
def repeatable():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield


def botorch_model(n, d):
    from botorch.models import SingleTaskGP

    x, y = data(n, d)
    return SingleTaskGP(x, y.unsqueeze(-1))


def fitted(model, mll_class):
    from botorch.fit import fit_gpytorch_mll

    model = copy.deepcopy(model)
    with repeatable():
        fit_gpytorch_mll(mll_class(model.likelihood, model))
    return model


def botorch_fit(n, d):
    model = botorch_model(n, d)
    peer = partial(fitted, model, gpytorch.mlls.ExactMarginalLogLikelihood)
    expected = cache(lambda: peer().covar_module.lengthscale)
    return Contest(
        accelerated(partial(fitted, model, ExactMarginalLogLikelihood)),
        {"BoTorch": peer},
        lambda result: scaled_error(result.covar_module.lengthscale, expected()),
        1e-2,
    )


def botorch_acquisition(n, d):
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.optim import optimize_acqf

    model = fitted(botorch_model(n, d), ExactMarginalLogLikelihood)
    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, d)

    def peer():
        # A fixed number of iterations, or rounding would decide how much work each side does.
        options = {"maxiter": 20}
        with repeatable():
            acquisition = qLogExpectedImprovement(model, best_f=0.9 * d)
            return optimize_acqf(acquisition, bounds, q=5, num_restarts=10, raw_samples=512, options=options)[1]

    expected = cache(peer)
    return Contest(accelerated(peer), {"BoTorch": peer}, lambda value: scaled_error(value, expected()), 1e-3)


def likelihood_memory(n, d):
    x, y = data(n, d)
    lengthscale = torch.ones(d, dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (x, y, lengthscale)]
    return with_gradients(lambda: pk.gp_log_likelihood(x, y, pk.Matern(lengthscale), 0.1), inputs)


def conjugate_gradient_memory(n, d):
    model = Model(*data(n, d, torch.float32), MatrixFreeKernel(gpytorch.kernels.MaternKernel()))
    return step(model, cholesky_up_to=0)


STOCK = gpytorch.mlls.ExactMarginalLogLikelihood
WORKLOADS = [
    *(Speed(f"packed Cholesky, float64, n = {n}", 1, partial(cholesky, n)) for n in (4000, 3877)),
    *(
        Speed(f"gp_log_likelihood +grad, float64, Matérn ARD, n = {n}, d = {d}", 3.5, partial(likelihood, n, d))
        for n, d in [(2000, 10), (1931, 11)]
    ),
    Speed("training step, Matérn ARD, n = 2000, d = 10", 2.2, partial(training_step, 2000, 10)),
    Speed("training step, Matérn ARD, n = 1931, d = 11", 2.2, partial(training_step, 1931, 11)),
    Speed("training step, Matérn ARD, n = 50, d = 10", None, partial(training_step, 50, 10)),
    Speed("training step, Matérn ARD, n = 300, d = 10", None, partial(training_step, 300, 10)),
    Speed("training step, rational quadratic, n = 2000", None, partial(training_step, 2000, 10, "RQKernel")),
    Speed("training step, accelerate() alone, n = 2000", None, partial(training_step, 2000, 10, mll_class=STOCK)),
    Speed("conjugate-gradient step, MatrixFreeKernel, n = 5000", None, partial(conjugate_gradient_step, 5000, 10)),
    *(
        Speed(
            f"acquisition {kernel} +grad, ({batch}, 5, 6) against ({batch}, 100, 6)",
            1,
            partial(acquisition_kernel, batch, 100, 6, kernel),
        )
        for kernel in ("RBFKernel", "MaternKernel")
        for batch in (1, 16, 512)
    ),
    *(Speed(f"BoTorch fit_gpytorch_mll, n = {n}, d = 6", None, partial(botorch_fit, n, 6)) for n in (50, 500)),
    Speed("BoTorch optimize_acqf, qLogEI, q = 5, n = 100, d = 6", None, partial(botorch_acquisition, 100, 6)),
    Memory(
        "gp_log_likelihood +grad, float64, n = 8000", 0.65 * 8000**2 * 8 / MIB, partial(likelihood_memory, 8000, 10)
    ),
    # A twentieth of the dense matrix.
    Memory(
        "conjugate-gradient step, MatrixFreeKernel, n = 30,000",
        30_000**2 * 4 / 20 / MIB,
        partial(conjugate_gradient_memory, 30_000, 10),
    ),
]
