"""Data on which a search could cost far more than it should. All searches are for 10 neighbors."""

from functools import partial

import torch

import pairkit as pk
from benchmarks.workloads import TimeRatio
from pairkit import _native


def padded(value, rows, d):
    return torch.randn(rows, d).masked_fill(torch.rand(rows, 1) < 0.5, value)


def clusters(count, spread, rows, d):
    return torch.randn(count, d)[torch.randint(count, (rows,))] + spread * torch.randn(rows, d)


TIES = {
    "all equal": partial(clusters, 1, 0),
    "20 distinct rows": partial(clusters, 20, 0),
    "each row twice": lambda rows, d: torch.randn(rows // 2 + 1, d).repeat(2, 1)[:rows],
    "sparse": lambda rows, d: torch.randn(rows, d) * (torch.rand(rows, d) < 1.5 / d),
    **{f"half are {value:g}": partial(padded, value) for value in (0, 1e6, torch.nan, torch.inf)},
}
DEFEATING = {
    "8 tight clusters": partial(clusters, 8, 1e-3),
    "30 looser clusters": partial(clusters, 30, 0.1),
    "one feature of ±10⁶": lambda rows, d: torch.randn(rows, d).index_add_(
        1, torch.tensor([0]), 1e6 * torch.randn(rows, 1).sign()
    ),
}


def search(draw, n, m, d, metric=None, method=""):
    torch.manual_seed(0)
    x, y = draw(n + m, d).split([n, m])

    def call():
        _native.module.force_search(method)
        indices = pk.knn(x, y, 10, metric=metric).indices
        _native.module.force_search("")
        return indices

    return call


def beside_plain(name, n, m, d, metric=None):
    title = f"{metric or 'euclidean'}, {n:,} × {m:,}, d = {d}, {name}"
    return TimeRatio(title, "randn", 3, *(partial(search, draw, n, m, d, metric) for draw in (TIES[name], torch.randn)))


WORKLOADS = [
    *(beside_plain(name, *shape) for shape in ((30_000, 30_000, 3), (1024, 32_768, 128)) for name in TIES),
    beside_plain("sparse", 1024, 32_768, 128, "cosine"),
    *(beside_plain(name, 1, 200_000, d) for d in (3, 128) for name in ("all equal", "half are 0")),
    *(
        TimeRatio(
            f"euclidean, 1,024 × 32,768, d = 128, {name}",
            "the scan alone",
            1.15,
            partial(search, draw, 1024, 32_768, 128),
            partial(search, draw, 1024, 32_768, 128, method="scan"),
        )
        for name, draw in DEFEATING.items()
    ),
]
