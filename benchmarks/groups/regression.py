"""Gaussian processes from kernel to prediction, beside scikit-learn and a dense Cholesky factorisation."""

from functools import cache, partial

import numpy as np
import scipy.linalg
import torch

import pairkit as pk
from benchmarks.peers import compiled
from benchmarks.reference import scaled_error
from benchmarks.workloads import MIB, Contest, Memory, Speed

# The textbook's values, in the order of scikit-learn's theta: the last is the noise.
THETA = np.log([66.0**2, 67, 2.4**2, 90, 1.3, 1, 0.66**2, 0.78, 1.2, 0.18**2, 0.134, 0.19**2])


def co2(every=1):
    from statsmodels.datasets import co2

    readings = co2.load_pandas().data.co2.dropna()[::every]
    years = (readings.index.year + (readings.index.day_of_year - 1) / 365.25).to_numpy()
    return torch.tensor(years)[:, None], torch.tensor(readings.to_numpy() - readings.mean())


def co2_kernel(p):
    seasons = p[2] * pk.RBF(p[3]) * pk.Periodic(p[4], period=p[5])
    return p[0] * pk.RBF(p[1]) + seasons + p[6] * pk.RationalQuadratic(p[8], alpha=p[7]) + p[9] * pk.RBF(p[10])


def co2_formula(x, y, p):
    gaps = x - y.T
    squares = gaps * gaps / 2
    seasons = p[2] * torch.exp(-squares / p[3] ** 2 - 2 * (torch.sin(torch.pi * gaps / p[5]) / p[4]) ** 2)
    irregular = p[6] * torch.exp(-p[7] * torch.log(1 + squares / (p[7] * p[8] ** 2)))
    return p[0] * torch.exp(-squares / p[1] ** 2) + seasons + irregular + p[9] * torch.exp(-squares / p[10] ** 2)


def co2_regressor(x, y, with_noise):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1 * kernels.RBF() + 1 * kernels.RBF() * kernels.ExpSineSquared() + 1 * kernels.RationalQuadratic()
    kernel += 1 * kernels.RBF()
    kernel = (
        (kernel + kernels.WhiteKernel()).clone_with_theta(THETA) if with_noise else kernel.clone_with_theta(THETA[:-1])
    )
    regressor = GaussianProcessRegressor(kernel, alpha=0 if with_noise else np.exp(THETA[-1]), optimizer=None)
    return cache(lambda: regressor.fit(x.numpy(), y.numpy()))


def likelihood(every):
    (x, y), theta = co2(every), torch.tensor(THETA, requires_grad=True)
    regressor = co2_regressor(x, y, with_noise=True)

    def ours():
        p = theta.exp()
        return torch.autograd.grad(pk.gp_log_likelihood(x, y, co2_kernel(p), p[-1]), theta)[0]

    def by_hand():
        p = theta.exp()
        matrix = compiled(co2_formula)(x, x, p)
        noisy = matrix.detach().clone()
        noisy.diagonal().add_(p[-1].detach())
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(noisy.T)).T
        weights = inverse @ y
        slope = inverse.addr_(weights, weights, beta=-0.5, alpha=0.5)
        return torch.autograd.grad([matrix, p[-1]], theta, [slope, slope.trace()])[0]

    def peer():
        return torch.tensor(regressor().log_marginal_likelihood(THETA, eval_gradient=True)[1])

    expected = cache(peer)
    return Contest(
        ours,
        {"scikit-learn": peer},
        lambda gradient: scaled_error(gradient, expected()),
        1e-6,
        {"compiled kernel, gradient by hand": by_hand},
        own_threads=True,
        flops=2 * len(x) ** 3,
    )


def prediction_contest(x, y, new, kernel, noise, regressor, formula):
    posterior = pk.gp_posterior(x, y, kernel, noise)

    @cache
    def fitted():
        return torch.tensor(regressor().L_), torch.tensor(regressor().alpha_), kernel.diag(new)

    def by_hand():
        (lower, weights, prior), cross = fitted(), formula(new, x)
        mean = cross @ weights
        solved = torch.linalg.solve_triangular(lower, cross.T, upper=False, out=cross.T)
        return mean, prior - solved.square_().sum(0)

    def peer():
        mean, deviation = regressor().predict(new.numpy(), return_std=True)
        return torch.from_numpy(mean), torch.from_numpy(deviation**2)

    expected = cache(peer)
    return Contest(
        lambda: posterior.predict(new),
        {"scikit-learn": peer},
        lambda result: max(map(scaled_error, result, expected())),
        1e-7,
        {"compiled kernel, dense solve": by_hand},
        own_threads=True,
        flops=2 * len(x) ** 2 * len(new),
    )


def co2_prediction(m):
    (x, y), p = co2(), torch.tensor(THETA).exp()
    new, regressor = torch.linspace(1958, 2030, m, dtype=x.dtype)[:, None], co2_regressor(x, y, with_noise=False)
    return prediction_contest(
        x, y, new, co2_kernel(p.tolist()), p[-1], regressor, lambda a, b: compiled(co2_formula)(a, b, p)
    )


def rbf_formula(x, y):
    return torch.exp(x @ y.T - x.square().sum(1, keepdim=True) / 2 - y.square().sum(1) / 2)


def rbf_prediction(n, m, d):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, new = torch.randn(n + m, d, dtype=torch.float64).split([n, m])
    y, regressor = x.sum(-1).sin(), GaussianProcessRegressor(kernels.RBF(), alpha=0.1, optimizer=None)
    fitted = cache(lambda: regressor.fit(x.numpy(), y.numpy()))
    return prediction_contest(x, y, new, pk.RBF(), 0.1, fitted, compiled(rbf_formula))


def health_visits(n):
    """The RAND Health Insurance Experiment: nine standardised covariates, and the logarithm of 1 + the visits."""
    from statsmodels.datasets import randhie

    data = randhie.load_pandas()
    x, y = torch.tensor(data.exog.to_numpy(float)[:n]), torch.tensor(data.endog.to_numpy(float)[:n]).log1p()
    return ((x - x.mean(0)) / x.std(0)).float().contiguous(), (y - y.mean()).float()


def synthetic(n, d=9):
    x = torch.randn(n, d)
    return x, (x.sum(-1) / 3).sin() + 0.3 * torch.randn(n)


def solve(data, n, kernel, noise=0.1):
    """Both peers get their matrix from pairkit, which is the fastest way."""
    x, y = data(n)

    def covariance():
        matrix = kernel(x)
        matrix.diagonal().add_(noise)
        return matrix.T

    def with_torch():
        matrix = covariance()
        lower, _ = torch.linalg.cholesky_ex(matrix, out=(matrix, torch.empty((), dtype=torch.int32)))
        half = torch.linalg.solve_triangular(lower, y[:, None], upper=False)
        return torch.linalg.solve_triangular(lower.T, half, upper=True)[:, 0]

    def with_scipy():
        factor = scipy.linalg.cho_factor(covariance().numpy(), lower=True, overwrite_a=True, check_finite=False)
        return torch.from_numpy(scipy.linalg.cho_solve(factor, y.numpy(), check_finite=False))

    def residual(solution):
        solution = solution.double()
        return float((pk.kernel_matmul(x.double(), None, solution, kernel) + noise * solution - y).norm() / y.norm())

    peers = {"torch's Cholesky, in place": with_torch, "SciPy's Cholesky, in place": with_scipy}
    return Contest(lambda: pk.kernel_solve(x, y, kernel, noise), peers, residual, 1e-4, own_threads=True)


def prediction_memory(m):
    (x, y), p = co2(), np.exp(THETA).tolist()
    new, kernel = torch.linspace(1958, 2030, m, dtype=x.dtype)[:, None], pk.Learnable(co2_kernel(p))
    return lambda: pk.gp_posterior(x, y, kernel, p[-1]).predict(new)


def solve_memory(n):
    x, y = synthetic(n)
    return lambda: pk.kernel_solve(x, y, pk.RBF(3.0), 0.1)


WORKLOADS = [
    Speed("CO2 likelihood +grad, float64, n = 2225", 8, partial(likelihood, 1)),
    Speed("CO2 likelihood +grad, float64, n = 1113", 8, partial(likelihood, 2)),
    Speed("CO2 predict, float64, 3000 new points", 2, partial(co2_prediction, 3000)),
    Speed("predict, one RBF, float64, n = 2225, 3000 new points, d = 9", 2, partial(rbf_prediction, 2225, 3000, 9)),
    Speed(
        "kernel_solve, RAND health data, Matérn, n = 20,000, d = 9",
        8,
        partial(solve, health_visits, 20_000, pk.Matern(2.0)),
    ),
    Speed("kernel_solve, randn, RBF(3), n = 20,000, d = 9", 8, partial(solve, synthetic, 20_000, pk.RBF(3.0))),
    Speed("kernel_solve, randn, Matern(3), n = 20,000, d = 9", 8, partial(solve, synthetic, 20_000, pk.Matern(3.0))),
    Speed("kernel_solve, randn, RBF(1), n = 20,000, d = 9", 8, partial(solve, synthetic, 20_000, pk.RBF(1.0))),
    Memory(
        "CO2 posterior and predict, 200,000 new points", 2225 * 2226 * 4 / MIB + 64, partial(prediction_memory, 200_000)
    ),
    Memory("kernel_solve, n = 20,000", None, partial(solve_memory, 20_000)),
]
