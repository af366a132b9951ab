"""SciPy's metrics, beside SciPy and beside the same formulas in torch."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from scipy.spatial import distance

import pairkit as pk
from benchmarks.peers import by_column, compiled, squared_product
from benchmarks.reference import scaled_error, some_rows
from benchmarks.workloads import Contest, Speed


def euclidean(x, y):
    return squared_product(x, y).clamp_(min=0).sqrt_()


def cosine(x, y):
    return torch.addmm(x.new_ones(()), F.normalize(x), F.normalize(y).T, alpha=-1)


def mahalanobis(x, y):
    factor = torch.linalg.cholesky(torch.cat([x, y]).T.cov())
    return euclidean(*(torch.linalg.solve_triangular(factor.T, z, upper=True, left=False) for z in (x, y)))


def seuclidean(x, y):
    scale = torch.cat([x, y]).std(0)
    return euclidean(x / scale, y / scale)


def jensenshannon(x, y):
    """One logarithm for each pair and feature."""
    x, y = x / x.sum(-1, keepdim=True), y / y.sum(-1, keepdim=True)
    own = (x * x.log()).sum(-1) + (y * y.log()).sum(-1)
    return ((own - ((x + y) * ((x + y) / 2).log()).sum(-1)) / 2).sqrt()


BY_PRODUCT = {
    "correlation": ("centre + matmul", lambda x, y: cosine(x - x.mean(1, True), y - y.mean(1, True))),
    "cosine": ("normalise + matmul", cosine),
    "euclidean": ("matmul in place", euclidean),
    "mahalanobis": ("whiten + matmul", mahalanobis),
    "seuclidean": ("scale + matmul", seuclidean),
    "sqeuclidean": ("matmul in place", lambda x, y: squared_product(x, y).clamp_(min=0)),
}
# Of points that broadcast against each other.
BY_FEATURE = {
    "braycurtis": lambda x, y: (x - y).abs().sum(-1) / (x + y).abs().sum(-1),
    "canberra": lambda x, y: ((x - y).abs() / (x.abs() + y.abs())).sum(-1),
    "chebyshev": lambda x, y: (x - y).abs().amax(-1),
    "cityblock": lambda x, y: (x - y).abs().sum(-1),
    "jensenshannon": jensenshannon,
    "minkowski": lambda x, y: (((x - y).abs() ** 3).sum(-1).log() / 3).exp(),
}
# Of the counts of features that are true in both rows, in the first alone, in the second alone, and in neither.
BY_COUNT = {
    "dice": lambda tt, tf, ft, ff: (tf + ft) / (2 * tt + tf + ft),
    "hamming": lambda tt, tf, ft, ff: (tf + ft) / (tt + tf + ft + ff),
    "jaccard": lambda tt, tf, ft, ff: (tf + ft) / (tt + tf + ft),
    "rogerstanimoto": lambda tt, tf, ft, ff: 2 * (tf + ft) / (tt + ff + 2 * (tf + ft)),
    "russellrao": lambda tt, tf, ft, ff: (tf + ft + ff) / (tt + tf + ft + ff),
    "sokalsneath": lambda tt, tf, ft, ff: 2 * (tf + ft) / (tt + 2 * (tf + ft)),
    "yule": lambda tt, tf, ft, ff: 2 * tf * ft / (tt * ff + tf * ft),
}


def counted(formula, x, y):
    # Counts are exact in float32.
    both = (x.float() @ y.float().T).double()
    in_x, in_y = x.sum(1, keepdim=True), y.sum(1)
    return formula(both, in_x - both, in_y - both, x.shape[1] - in_x - in_y + both)


def skilled(name, x, y):
    if name in BY_PRODUCT:
        label, function = BY_PRODUCT[name]
        return {label: partial(function, x, y)}
    if name in BY_COUNT:
        return {"compiled, matmul": partial(compiled(counted), BY_COUNT[name], x, y)}
    formula = compiled(BY_FEATURE[name])
    return {
        "compiled": lambda: formula(x[:, None], y),
        "compiled, by column": lambda: formula(x[:, None], by_column(y)),
    }


def metric(name, n, d):
    x, y = torch.rand(2, n, d, dtype=torch.float64)
    if name in BY_COUNT:
        x, y = x.round(), y.round()
    options = {"p": 3} if name == "minkowski" else {}
    takes_floats = name not in BY_COUNT or name == "hamming"

    @cache
    def expected():
        # A few rows are enough, given the statistics that SciPy would estimate from all.
        pooled = torch.cat([x, y])
        estimated = {"mahalanobis": {"VI": pooled.T.cov().inverse()}, "seuclidean": {"V": pooled.var(0)}}
        return torch.from_numpy(distance.cdist(some_rows(x), y, name, **options, **estimated.get(name, {})))

    return Contest(
        lambda: pk.cdist(x, y, metric=name, **options),
        {"SciPy, 1 thread": partial(distance.cdist, x.numpy(), y.numpy(), name, **options)},
        lambda result: scaled_error(some_rows(torch.as_tensor(result)), expected()),
        1e-12,
        skilled(name, x, y),
        peer_tolerance=1e-9,
        # A product's rate is no limit for popcounts.
        flops=4 * n * n * d * takes_floats,
        bytes=8 * n * n * takes_floats,
    )


MEAN_TARGET = 6
WORKLOADS = [
    Speed(f"{name}{', p = 3' * (name == 'minkowski')}, float64, 1024², d = 128", 3, partial(metric, name, 1024, 128))
    for name in sorted(BY_PRODUCT | BY_FEATURE | BY_COUNT)
]
