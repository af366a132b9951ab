import itertools
from functools import partial

import torch

import pairkit as pk
from benchmarks.harness import Contest, Memory, Speed
from benchmarks.reference import EPS, direct, scaled_error, some_rows, with_gradients


def exact_matern(x, y, lengthscale):
    a = 5**0.5 * direct(x.double() / lengthscale.double(), y.double() / lengthscale.double())
    return (1 + a + a * a / 3) * torch.exp(-a)


def matern(n, m, d, gradient=False):
    from gpytorch.kernels import MaternKernel

    x, y = torch.randn(n, d, requires_grad=gradient), torch.randn(m, d, requires_grad=gradient)
    peer = MaternKernel(2.5, ard_num_dims=d).initialize(lengthscale=1 + 2 * torch.rand(d)).requires_grad_(gradient)
    calls = [lambda: pk.Matern(peer.lengthscale)(x, y), lambda: peer(x, y).to_dense()]
    rows = some_rows(x).detach().double().requires_grad_()
    expected = exact_matern(rows, y.detach(), peer.lengthscale.detach())
    if gradient:
        upstream = torch.randn(n, m)
        calls = [with_gradients(call, (x, y, peer.raw_lengthscale), upstream) for call in calls]
        (expected,) = torch.autograd.grad(expected, rows, some_rows(upstream).double())
    return Contest(
        calls[0],
        {"GPyTorch": calls[1]},
        lambda result: scaled_error(some_rows(result[0] if gradient else result), expected),
        32 * EPS,
        flops=(8 if gradient else 2) * n * m * d,
        bytes=(8 if gradient else 4) * n * m,
    )


def dense_rbf(x, y, gamma):
    return torch.exp(-gamma * torch.cdist(x, y) ** 2)


def matmul(n, m, d):
    from pykeops.torch import LazyTensor

    x, y, v, gamma = torch.randn(n, d), torch.randn(m, d), torch.randn(m, 1), 1 / d
    lazy = (-gamma * LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp()
    expected = torch.exp(-gamma * direct(some_rows(x), y) ** 2) @ v.double()
    return Contest(
        lambda: pk.kernel_matmul(x, y, v, pk.RBF(gamma=gamma)),
        {"KeOps": lambda: lazy @ v, "dense torch": lambda: dense_rbf(x, y, gamma) @ v},
        lambda result: scaled_error(some_rows(result), expected),
        32 * EPS,
        flops=2 * n * m * (d + 1),
    )


def dense_mmd2(x, y, gamma):
    return dense_rbf(x, x, gamma).mean() + dense_rbf(y, y, gamma).mean() - 2 * dense_rbf(x, y, gamma).mean()


def mmd2(n, m, d):
    x, y, gamma = torch.randn(n, d), torch.randn(m, d) + 0.5, 1 / d
    kernel, expected = pk.RBF(gamma=gamma), dense_mmd2(x.double(), y.double(), gamma)
    return Contest(
        lambda: pk.mmd2(x, y, kernel),
        {"three means": lambda: dense_mmd2(x, y, gamma)},
        lambda result: scaled_error(result, expected),
        64 * EPS,
    )


def mmd2_gradient(n, m, d):
    x, y, gamma = torch.randn(n, d, requires_grad=True), (torch.randn(m, d) + 0.5).requires_grad_(), 1 / d
    (expected,) = torch.autograd.grad(dense_mmd2(x.double(), y.double(), gamma), x)
    return Contest(
        with_gradients(lambda: pk.mmd2(x, y, pk.RBF(gamma=gamma)), (x, y)),
        {"three means": with_gradients(lambda: dense_mmd2(x, y, gamma), (x, y))},
        lambda gradients: scaled_error(gradients[0], expected),
        64 * EPS,
        flops=3 * (n + m) ** 2 * d,
    )


def looped_mmd2(z, groups, strata, gamma):
    total = 0
    for stratum in strata.unique():
        rows, labels = z[strata == stratum], groups[strata == stratum]
        for x, y in itertools.combinations([rows[labels == label] for label in labels.unique()], 2):
            total = total + dense_mmd2(x, y, gamma)
    return total


def grouped_mmd2(n, strata_count, group_count, d):
    z, gamma = torch.randn(n, d, requires_grad=True), 1 / d
    groups, strata = torch.randint(group_count, (n,)), torch.randint(strata_count, (n,))
    (expected,) = torch.autograd.grad(looped_mmd2(z.double(), groups, strata, gamma), z)
    return Contest(
        with_gradients(lambda: pk.grouped_mmd2(z, groups, pk.RBF(gamma=gamma), strata=strata), (z,)),
        {"a loop of three means": with_gradients(lambda: looped_mmd2(z, groups, strata, gamma), (z,))},
        lambda gradients: scaled_error(gradients[0], expected),
        64 * EPS,
    )


def dense_mmd_test(x, y, gamma, permutations):
    pooled, n, m = torch.cat([x, y]), len(x), len(y)
    kernel = dense_rbf(pooled, pooled, gamma).fill_diagonal_(0)
    orders = [torch.arange(n + m), *[torch.randperm(n + m) for _ in range(permutations)]]
    in_x = (torch.stack(orders) < n).to(x.dtype)
    sums = in_x @ kernel
    xx = (sums * in_x).sum(1)
    xy = sums.sum(1) - xx
    statistics = xx / (n * (n - 1)) + (kernel.sum() - xx - 2 * xy) / (m * (m - 1)) - 2 * xy / (n * m)
    return statistics[0], (statistics >= statistics[0]).float().mean()


def mmd_test(n, m, d, permutations=999):
    x, y, gamma = torch.randn(n, d), torch.randn(m, d) + 0.5, 1 / d
    expected = dense_mmd_test(x.double(), y.double(), gamma, 0)[0]
    return Contest(
        lambda: pk.mmd_test(x, y, pk.RBF(gamma=gamma), permutations=permutations),
        {"dense kernel and one matmul": lambda: dense_mmd_test(x, y, gamma, permutations)},
        lambda result: scaled_error(result[0], expected),
        64 * EPS,
        flops=(n + m) ** 2 * permutations,
    )


MATRIX_FREE = {
    "kernel_matmul": lambda x, y, v, kernel: pk.kernel_matmul(x, y, v, kernel),
    "kernel_logsumexp": lambda x, y, v, kernel: pk.kernel_logsumexp(x, y, kernel, bias=v),
    "mmd2": lambda x, y, v, kernel: pk.mmd2(x, y, kernel),
}


def matrix_free_memory(name, n, d):
    x, y, v = (torch.randn(shape, requires_grad=True) for shape in ((n, d), (n, d), (n,)))
    return lambda: MATRIX_FREE[name](x, y, v, pk.RBF(d**0.5)).sum().backward()


def permutation_memory(n, d):
    return partial(pk.mmd_test, *torch.randn(2, n, d))


WORKLOADS = [
    Speed("Matérn 5/2 ARD 2048², d = 10", 8, partial(matern, 2048, 2048, 10)),
    Speed("Matérn 5/2 ARD 1999 × 2101, d = 11", 8, partial(matern, 1999, 2101, 11)),
    Speed("Matérn 5/2 ARD +grad 2048², d = 10", 10, partial(matern, 2048, 2048, 10, True)),
    Speed("Matérn 5/2 ARD +grad 1999 × 2101, d = 11", 10, partial(matern, 1999, 2101, 11, True)),
    Speed("RBF kernel_matmul 8192², d = 3", 20, partial(matmul, 8192, 8192, 3)),
    Speed("RBF kernel_matmul 8192², d = 32", 10, partial(matmul, 8192, 8192, 32)),
    Speed("RBF kernel_matmul 7999 × 8301, d = 33", 10, partial(matmul, 7999, 8301, 33)),
    Speed("mmd2 +grad 2048 + 2048, d = 16", 12, partial(mmd2_gradient, 2048, 2048, 16)),
    Speed("mmd2 +grad 1999 + 2101, d = 17", 12, partial(mmd2_gradient, 1999, 2101, 17)),
    Speed("one mmd2 call 16 + 16, d = 10", 3, partial(mmd2, 16, 16, 10)),
    Speed("one mmd2 call 15 + 19, d = 11", 3, partial(mmd2, 15, 19, 11)),
    Speed("grouped_mmd2 +grad, 768 rows, 30 strata, 5 groups, d = 10", 100, partial(grouped_mmd2, 768, 30, 5, 10)),
    Speed("mmd_test 1000 + 1000, d = 16, 999 permutations", 1.5, partial(mmd_test, 1000, 1000, 16)),
    Speed("mmd_test 937 + 1151, d = 17, 999 permutations", 1.5, partial(mmd_test, 937, 1151, 17)),
    *(
        Memory(f"{name} +grad 100,000², d = 16", 128, partial(matrix_free_memory, name, 100_000, 16))
        for name in MATRIX_FREE
    ),
    Memory("mmd_test 10,000 + 10,000, d = 16", 128, partial(permutation_memory, 10_000, 16)),
]
