import itertools
import math
from functools import cache, partial

import numpy as np
import torch

import pairkit as pk
from benchmarks.peers import augmented, blocks, compiled, compiled_forms, squared_matmul
from benchmarks.reference import EPS, direct, scaled_error, some_rows, with_gradients
from benchmarks.workloads import Contest, Memory, Speed

# Powers of 2 cost less than those of e.
LOG2_E = math.log2(math.e)


def exact_matern(x, y, lengthscale):
    a = 5**0.5 * direct(x.double() / lengthscale.double(), y.double() / lengthscale.double())
    return (1 + a + a * a / 3) * torch.exp(-a)


def matern_formula(squared, x, y):
    """Of points that are divided by their lengthscales."""
    s = 5 * squared(x, y)
    a = s.clamp(min=1e-30).sqrt()
    return (1 + a + s / 3) * torch.exp(-a)


def blocked_matern(x, y):
    left, right = augmented(x, y, 5)
    result = x.new_empty(len(x), len(y))
    for rows in blocks(*result.shape):
        s = torch.mm(left[rows], right.T, out=result[rows]).clamp_(min=0)
        a = s.sqrt()
        torch.add(a, s, alpha=1 / 3, out=s).add_(1).mul_(a.neg_().exp_())
    return result


def matern_slopes(s, upstream):
    a = s.clamp(min=0).sqrt()
    decay = torch.exp(-a)
    return (1 + a + s / 3) * decay, upstream * (1 + a) * decay


def matern_by_hand(x, y, upstream):
    """The gradients of both sets of points. The matrix is made too, as the other contenders make it."""
    left, right = augmented(x, y, 5)
    _, weights = compiled(matern_slopes)(left @ right.T, upstream)
    return (
        5 / 3 * (weights @ y - weights.sum(1, keepdim=True) * x),
        5 / 3 * (weights.T @ x - weights.sum(0).unsqueeze(1) * y),
    )


def matern(n, m, d, gradient=False):
    from gpytorch.kernels import MaternKernel

    x, y = torch.randn(n, d, requires_grad=gradient), torch.randn(m, d, requires_grad=gradient)
    peer = MaternKernel(2.5, ard_num_dims=d).initialize(lengthscale=1 + 2 * torch.rand(d)).requires_grad_(gradient)
    inputs, upstream = (x, y, peer.raw_lengthscale), torch.randn(n, m)

    def scaled():
        lengthscale = peer.lengthscale
        return x / lengthscale, y / lengthscale

    def by_hand():
        points = scaled()
        return torch.autograd.grad(points, inputs, matern_by_hand(*(z.detach() for z in points), upstream))

    calls = {
        "ours": lambda: pk.Matern(peer.lengthscale)(x, y),
        "GPyTorch": lambda: peer(x, y).to_dense(),
        **compiled_forms(matern_formula, "matmul" if gradient else "unrolled matmul", scaled),
    }
    rows = some_rows(x).detach().double().requires_grad_()
    expected = exact_matern(rows, y.detach(), peer.lengthscale.detach())
    if gradient:
        calls = {name: with_gradients(call, inputs, upstream) for name, call in calls.items()}
        calls["compiled, gradient by hand"] = by_hand
        (expected,) = torch.autograd.grad(expected, rows, some_rows(upstream).double())
    else:
        calls["blocked in place"] = lambda: blocked_matern(*scaled())
    return Contest(
        calls.pop("ours"),
        {"GPyTorch": calls.pop("GPyTorch")},
        lambda result: scaled_error(some_rows(result[0] if gradient else result), expected),
        32 * EPS,
        calls,
        flops=(8 if gradient else 2) * n * m * d,
        bytes=(8 if gradient else 4) * n * m,
    )


def dense_rbf(x, y, gamma):
    return torch.exp(-gamma * torch.cdist(x, y) ** 2)


def rbf_times(squared, x, y, v, gamma):
    # A sum fuses with the kernel, and a matrix product would not.
    return (torch.exp(-gamma * squared(x, y)) * v.T).sum(1, keepdim=True)


def blocked_rbf_times(x, y, v, gamma):
    left, right = augmented(x, y, -gamma * LOG2_E)
    return torch.cat([(left[rows] @ right.T).exp2_() @ v for rows in blocks(len(x), len(y))])


def matmul(n, m, d):
    x, y, v, gamma = torch.randn(n, d), torch.randn(m, d), torch.randn(m, 1), 1 / d
    expected = torch.exp(-gamma * direct(some_rows(x), y) ** 2) @ v.double()
    return Contest(
        lambda: pk.kernel_matmul(x, y, v, pk.RBF(gamma=gamma)),
        {"dense torch": lambda: dense_rbf(x, y, gamma) @ v},
        lambda result: scaled_error(some_rows(result), expected),
        32 * EPS,
        {
            "blocked in place": lambda: blocked_rbf_times(x, y, v, gamma),
            **compiled_forms(rbf_times, "unrolled" if d <= 10 else "", lambda: (x, y), v, gamma),
        },
        flops=2 * n * m * (d + 1),
    )


def dense_mmd2(x, y, gamma):
    return dense_rbf(x, x, gamma).mean() + dense_rbf(y, y, gamma).mean() - 2 * dense_rbf(x, y, gamma).mean()


def mmd2_formula(squared, x, y, gamma):
    xx, yy, xy = (torch.exp(-gamma * squared(a, b)).mean() for a, b in ((x, x), (y, y), (x, y)))
    return xx + yy - 2 * xy


def signed_weights(x, y):
    return torch.cat([x.new_full((len(x), 1), 1 / len(x)), y.new_full((len(y), 1), -1 / len(y))])


@torch.no_grad()
def mmd2_by_hand(x, y, gamma):
    """One pass over the upper triangle of the pooled kernel gives the gradients, and the value in its last column."""
    z, w = torch.cat([x, y]), signed_weights(x, y)
    left, right = augmented(z, z, -gamma * LOG2_E)
    v = torch.cat([w * z, w], 1)
    sums = torch.zeros_like(v)
    for rows in blocks(len(z), len(z)):
        kernel = (left[rows] @ right[rows.start :].T).exp2_()
        sums[rows].addmm_(kernel, v[rows.start :])
        sums[rows.stop :].addmm_(kernel[:, len(kernel) :].T, v[rows])
    return (4 * gamma * w * (sums[:, :-1] - sums[:, -1:] * z)).split([len(x), len(y)])


def mmd2(n, m, d):
    x, y, gamma = torch.randn(n, d), torch.randn(m, d) + 0.5, 1 / d
    kernel, expected = pk.RBF(gamma=gamma), dense_mmd2(x.double(), y.double(), gamma)
    return Contest(
        lambda: pk.mmd2(x, y, kernel),
        {"three means": lambda: dense_mmd2(x, y, gamma)},
        lambda result: scaled_error(result, expected),
        64 * EPS,
        compiled_forms(mmd2_formula, "direct", lambda: (x, y), gamma),
    )


def mmd2_gradient(n, m, d):
    x, y, gamma = torch.randn(n, d, requires_grad=True), (torch.randn(m, d) + 0.5).requires_grad_(), 1 / d
    expected = cache(lambda: torch.autograd.grad(dense_mmd2(x.double(), y.double(), gamma), x)[0])
    forms = compiled_forms(mmd2_formula, "direct" if n < 100 else "matmul", lambda: (x, y), gamma)
    return Contest(
        with_gradients(lambda: pk.mmd2(x, y, pk.RBF(gamma=gamma)), (x, y)),
        {"three means": with_gradients(lambda: dense_mmd2(x, y, gamma), (x, y))},
        lambda gradients: scaled_error(gradients[0], expected()),
        64 * EPS,
        {
            "blocked, gradient by hand": lambda: mmd2_by_hand(x, y, gamma),
            **{name: with_gradients(call, (x, y)) for name, call in forms.items()},
        },
        flops=3 * (n + m) ** 2 * d,
    )


def looped_mmd2(z, groups, strata, gamma):
    total = 0
    for stratum in strata.unique():
        rows, labels = z[strata == stratum], groups[strata == stratum]
        for x, y in itertools.combinations([rows[labels == label] for label in labels.unique()], 2):
            total = total + dense_mmd2(x, y, gamma)
    return total


def weighted_rbf(z, groups, shares, present, gamma):
    """Over pairs of groups, the sum of ‖μa − μb‖² is G Σ ‖μa‖² − ‖Σ μa‖²."""
    weights = (
        shares[:, :, None] * shares[:, None] * (present[:, None, None] * (groups[:, :, None] == groups[:, None]) - 1)
    )
    return (weights * torch.exp(-gamma * squared_matmul(z, z))).sum()


def padded_mmd2(z, groups, strata, gamma, total=weighted_rbf):
    """Makes each stratum a batch entry, padded with rows of weight 0."""
    strata, order = strata.sort()
    sizes = strata.bincount()
    counts = z.new_zeros(len(sizes), int(groups.max()) + 1)
    counts.index_put_((strata, groups[order]), z.new_ones(()), accumulate=True)
    slots = torch.arange(int(sizes.max()))
    rows = order[((sizes.cumsum(0) - sizes)[:, None] + slots).clamp_(max=len(z) - 1)]
    labels = groups[rows]
    shares = (slots < sizes[:, None]) / counts.gather(1, labels).clamp_(min=1)
    return total(z.index_select(0, rows.flatten()).unflatten(0, rows.shape), labels, shares, (counts > 0).sum(1), gamma)


def grouped_mmd2(n, strata_count, group_count, d):
    z, gamma = torch.randn(n, d, requires_grad=True), 1 / d
    groups, strata = torch.randint(group_count, (n,)), torch.randint(strata_count, (n,))
    (expected,) = torch.autograd.grad(looped_mmd2(z.double(), groups, strata, gamma), z)
    return Contest(
        with_gradients(lambda: pk.grouped_mmd2(z, groups, pk.RBF(gamma=gamma), strata=strata), (z,)),
        {"a loop of three means": with_gradients(lambda: looped_mmd2(z, groups, strata, gamma), (z,))},
        lambda gradients: scaled_error(gradients[0], expected),
        64 * EPS,
        {
            name: with_gradients(partial(padded_mmd2, z, groups, strata, gamma, total), (z,))
            for name, total in (("padded batch", weighted_rbf), ("padded batch, compiled", compiled(weighted_rbf)))
        },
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


def blocked_mmd_test(x, y, gamma, permutations):
    """Multiplies the labellings by the upper triangle only."""
    pooled, n, m = torch.cat([x, y]), len(x), len(y)
    left, right = augmented(pooled, pooled, -gamma * LOG2_E)
    # The rows with the n least of some random keys are a labelling.
    keys = np.random.default_rng(0).random((1 + permutations, n + m), np.float32)
    keys[0] = np.arange(n + m)
    in_x = torch.from_numpy(keys < np.partition(keys, n, axis=1)[:, n : n + 1]).to(x.dtype)
    xx, row_sums = x.new_zeros(len(in_x)), x.new_zeros(n + m)
    for rows in blocks(n + m, n + m):
        kernel = (left[rows] @ right[rows.start :].T).exp2_().triu_(1)
        xx += 2 * (in_x[:, rows.start :] @ kernel.T).mul_(in_x[:, rows]).sum(1)
        row_sums[rows] += kernel.sum(1)
        row_sums[rows.start :] += kernel.sum(0)
    xy = in_x @ row_sums - xx
    statistics = xx / (n * (n - 1)) + (row_sums.sum() - xx - 2 * xy) / (m * (m - 1)) - 2 * xy / (n * m)
    return statistics[0], (statistics >= statistics[0]).float().mean()


def mmd_test(n, m, d, permutations=999):
    x, y, gamma = torch.randn(n, d), torch.randn(m, d) + 0.5, 1 / d
    expected = dense_mmd_test(x.double(), y.double(), gamma, 0)[0]
    return Contest(
        lambda: pk.mmd_test(x, y, pk.RBF(gamma=gamma), permutations=permutations),
        {"dense kernel and one matmul": lambda: dense_mmd_test(x, y, gamma, permutations)},
        lambda result: scaled_error(result[0], expected),
        64 * EPS,
        {"blocked, one triangle": lambda: blocked_mmd_test(x, y, gamma, permutations)},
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
    Speed("Matérn 5/2 ARD 2048², d = 10", 8, partial(matern, 2048, 2048, 10), 3),
    Speed("Matérn 5/2 ARD 1999 × 2101, d = 11", 8, partial(matern, 1999, 2101, 11), 3),
    Speed("Matérn 5/2 ARD +grad 2048², d = 10", 10, partial(matern, 2048, 2048, 10, True)),
    Speed("Matérn 5/2 ARD +grad 1999 × 2101, d = 11", 10, partial(matern, 1999, 2101, 11, True)),
    Speed("RBF kernel_matmul 8192², d = 3", 20, partial(matmul, 8192, 8192, 3), 3),
    Speed("RBF kernel_matmul 8192², d = 32", 10, partial(matmul, 8192, 8192, 32), 3),
    Speed("RBF kernel_matmul 7999 × 8301, d = 33", 10, partial(matmul, 7999, 8301, 33), 3),
    Speed("mmd2 +grad 2048 + 2048, d = 16", 12, partial(mmd2_gradient, 2048, 2048, 16), 5),
    Speed("mmd2 +grad 1999 + 2101, d = 17", 12, partial(mmd2_gradient, 1999, 2101, 17), 5),
    Speed("mmd2 +grad 2048 + 2048, d = 512", None, partial(mmd2_gradient, 2048, 2048, 512), 1.6),
    Speed("one mmd2 call +grad 16 + 16, d = 10", 3, partial(mmd2_gradient, 16, 16, 10)),
    Speed("one mmd2 call 16 + 16, d = 10", 3, partial(mmd2, 16, 16, 10)),
    Speed("one mmd2 call 15 + 19, d = 11", 3, partial(mmd2, 15, 19, 11)),
    Speed("grouped_mmd2 +grad, 768 rows, 30 strata, 5 groups, d = 10", 150, partial(grouped_mmd2, 768, 30, 5, 10)),
    Speed("mmd_test 1000 + 1000, d = 16, 999 permutations", 1.5, partial(mmd_test, 1000, 1000, 16)),
    Speed("mmd_test 937 + 1151, d = 17, 999 permutations", 1.5, partial(mmd_test, 937, 1151, 17)),
    *(
        Memory(f"{name} +grad 100,000², d = 16", 128, partial(matrix_free_memory, name, 100_000, 16))
        for name in MATRIX_FREE
    ),
    Memory("mmd_test 10,000 + 10,000, d = 16", 128, partial(permutation_memory, 10_000, 16)),
]
