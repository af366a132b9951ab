"""Times the Triton kernels with other tiles than those in use, each on a call that depends on it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

import pairkit as pk
from benchmarks.groups.gpu import M, N, clusters, normal
from benchmarks.harness import median_seconds
from benchmarks.reference import with_gradients
from benchmarks.workloads import Call
from pairkit._backends.triton.spec import TILES, Tile


def forward(function, n, m, d) -> Call:
    return partial(function, torch.randn(n, d), torch.randn(m, d))


def backward(function, d, load=normal) -> Call:
    x, y = (points.clone().requires_grad_() for points in load(2 * N, d).split(N))
    return with_gradients(partial(function, x, y), (x, y), torch.randn_like(function(x, y)))


def times(columns):
    return lambda x, y: pk.kernel_matmul(x, y, y[:, :1].expand(-1, columns), pk.RBF(4.0))


def nearest(x, y):
    return pk.knn(x, y, 10)


def sampled(sets, n) -> Call:
    return partial(pk.farthest_points, torch.randn(sets, n, 3), n // 8)


# For each tile: a call, and the candidates.
TRIALS = {
    "distance": (partial(forward, pk.cdist, N, N, 16), [(4, 128, 1), (8, 64, 1), (8, 128, 1, 0, 1, 168)]),
    "kernel": (partial(forward, times(1), N, N, 16), [(4, 128, 1), (8, 64, 1), (8, 128, 1, 0, 1, 168)]),
    "product": (partial(forward, times(64), N, N, 16), [(16, 32, 1), (16, 128, 4), (32, 64, 4)]),
    "nearest": (partial(forward, nearest, N, M, 3), [(4, 128, 1), (8, 32, 1), (16, 32, 1)]),
    "held gradient": (partial(backward, pk.cdist, 16), [(4, 64, 1), (8, 128, 1), (8, 64, 1, 0, 1, 168)]),
    "gradient": (partial(backward, partial(pk.cdist, p=1), 32), [(16, 64, 1), (8, 128, 1), (16, 32, 1)]),
    "factors": (
        partial(backward, pk.cdist, 128),
        [(32, 64, 8, 0, 1, 128), (32, 64, 4, 0, 1, 128), (32, 128, 8, 0, 1, 128)],
    ),
    "expanded": (
        partial(forward, pk.cdist, N, N, 384),
        [(64, 64, 4, 64, 2), (64, 64, 4, 128, 2), (128, 64, 8, 64, 3), (128, 64, 8, 128, 2), (64, 32, 4, 64, 3, 168)],
    ),
    "contraction": (
        partial(backward, pk.cdist, 384),
        [(64, 128, 4, 0, 2), (64, 128, 4, 0, 3), (128, 64, 4, 0, 3), (64, 64, 4, 0, 3)],
    ),
    "differences": (partial(backward, pk.cdist, 384, clusters), [(16, 64, 1), (8, 64, 1), (4, 128, 1)]),
    "screen": (
        partial(forward, nearest, N, M, 384),
        [(128, 128, 8, 128, 3), (64, 128, 4, 128, 2), (128, 64, 4, 128, 3), (128, 64, 8, 128, 2, 128)],
    ),
    "farthest": (partial(sampled, 32, 16_384), [(1, 512, 4), (1, 2048, 16), (1, 4096, 32)]),
    "short farthest": (partial(sampled, 4096, 100), [(1, 64, 1), (1, 128, 2)]),
}


@contextlib.contextmanager
def _using(name: str, tile: Tile) -> Iterator[None]:
    with mock.patch.dict(TILES, {name: tile}):
        yield


def candidates(name: str) -> list[Tile]:
    """The tile in use comes first."""
    return list(dict.fromkeys([TILES[name], *[Tile(*tile) for tile in TRIALS[name][1]]]))


def seconds(name: str, tile: Tile, budget: float = 0.03) -> float:
    with _using(name, tile):
        with torch.device("cuda"):
            call = TRIALS[name][0]()
        return median_seconds({"": call}, budget, "cuda")[""]
