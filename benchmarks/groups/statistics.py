"""HSIC, and the tests of two samples over several kernels and of independence."""

from functools import cache, partial

import torch

import pairkit as pk
from benchmarks.data import activations, digits
from benchmarks.peers import compiled, squared_matmul
from benchmarks.reference import scaled_error, with_gradients
from benchmarks.workloads import Contest, Memory, Speed


def dependent(n, d):
    x = torch.randn(n, d)
    return x, x.square() + torch.randn(n, d)


def doubly_centred(x, gamma):
    matrix = torch.exp(-gamma * squared_matmul(x, x))
    means = matrix.mean(1)
    return matrix - (means - means.mean() / 2)[:, None] - (means - means.mean() / 2)


def dense_hsic(x, y, gammas, normalize):
    first = doubly_centred(x, gammas[0])
    if not normalize:
        # Centring one matrix is enough.
        return (first * torch.exp(-gammas[1] * squared_matmul(y, y))).mean()
    second = doubly_centred(y, gammas[1])
    return (first * second).sum() / (first.square().sum() * second.square().sum()).sqrt()


def median_gammas(*samples):
    return [0.5 / pk.median_distance(sample).item() ** 2 for sample in samples]


def hsic(data, normalize=False):
    x, y = inputs = [sample.clone().requires_grad_() for sample in data()]
    gammas = median_gammas(x, y)
    kernels = [pk.RBF(gamma=gamma) for gamma in gammas]
    expected = cache(with_gradients(lambda: dense_hsic(x.double(), y.double(), gammas, normalize), inputs))
    return Contest(
        with_gradients(lambda: pk.hsic(x, y, *kernels, normalize=normalize), inputs),
        {"dense torch": with_gradients(lambda: dense_hsic(x, y, gammas, normalize), inputs)},
        lambda gradients: max(map(scaled_error, gradients, expected())),
        1e-4,
        {"compiled": with_gradients(lambda: compiled(dense_hsic)(x, y, gammas, normalize), inputs)},
    )


def hsic_test(n, d, permutations=999):
    x, y = dependent(n, d)
    gammas = median_gammas(x, y)
    expected = cache(lambda: dense_hsic(x.double(), y.double(), gammas, False))

    def dense():
        first, second = doubly_centred(x, gammas[0]).flatten(), doubly_centred(y, gammas[1])
        orders = [torch.arange(n), *[torch.randperm(n) for _ in range(permutations)]]
        statistics = torch.stack(
            [first @ second.index_select(0, o).gather(1, o.expand(n, n)).flatten() for o in orders]
        )
        return statistics[0] / n**2, (statistics >= statistics[0]).float().mean()

    return Contest(
        lambda: pk.hsic_test(x, y, *[pk.RBF(gamma=gamma) for gamma in gammas], permutations=permutations),
        {"dense matrices, gathered": dense},
        lambda result: scaled_error(result[0], expected()),
        1e-5,
    )


def fused_test(data):
    """The peer's ten p-values would still need a correction, so only ours is checked."""
    x, y = data()
    kernels = [pk.RBF(2.0**power * pk.median_distance(x, y).item()) for power in torch.linspace(-2, 2, 10).tolist()]
    expected = cache(lambda: pk.mmd_test(x.double(), y.double(), kernels, permutations=1).statistic)
    return Contest(
        lambda: pk.mmd_test(x, y, kernels),
        {"10 calls": lambda: [pk.mmd_test(x, y, kernel) for kernel in kernels]},
        lambda result: 0.0 if isinstance(result, list) else scaled_error(result.statistic, expected()),
        1e-4,
    )


def shifted(n, m, d):
    return torch.randn(n, d), torch.randn(m, d) + 0.2


def hsic_memory(n, d):
    x, y = inputs = [sample.requires_grad_() for sample in dependent(n, d)]
    return with_gradients(lambda: pk.hsic(x, y), inputs)


WORKLOADS = [
    Speed("hsic +grad, n = 4096, d = 16", 8, partial(hsic, partial(dependent, 4096, 16))),
    Speed("hsic +grad, n = 3877, d = 17", 8, partial(hsic, partial(dependent, 3877, 17))),
    Speed("hsic +grad, n = 256, d = 16", None, partial(hsic, partial(dependent, 256, 16))),
    Speed(
        "CKA +grad, 1797 digits and their 512 ReLU outputs",
        None,
        partial(hsic, lambda: (digits(), activations(30)), True),
    ),
    Speed("hsic_test, n = 1000, d = 4, 999 permutations", None, partial(hsic_test, 1000, 4)),
    Speed("hsic_test, n = 500, d = 256, 999 permutations", None, partial(hsic_test, 500, 256)),
    Speed("mmd_test, 10 kernels, 1000 + 1000, d = 16", 1.2, partial(fused_test, partial(shifted, 1000, 1000, 16))),
    Speed("mmd_test, 10 kernels, 237 + 351, d = 2", 1.2, partial(fused_test, partial(shifted, 237, 351, 2))),
    Speed("mmd_test, 10 kernels, 900 + 897 digits", 1.2, partial(fused_test, lambda: digits().split(900))),
    Memory("hsic +grad, n = 50,000, d = 16", 128, partial(hsic_memory, 50_000, 16)),
]
