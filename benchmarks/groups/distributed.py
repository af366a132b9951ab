"""Two one-thread gloo ranks on loopback, against one thread that holds all the rows.

The error is the largest difference from the local float64 result, over its largest magnitude.
"""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

import pairkit as pk
import pairkit.distributed
from benchmarks.reference import scaled_error
from benchmarks.workloads import Contest, Speed

RANKS = 2
KERNEL = pk.RBF(4.0)


def with_gradient(function, x: torch.Tensor) -> torch.Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


# Each takes pairkit or pairkit.distributed, and gives one line per row of x.
CALLS = {
    "knn, k = 10": lambda library, x, y: library.knn(x, y, 10).distances,
    "kernel_matmul": lambda library, x, y: library.kernel_matmul(x, y, y[:, :1], KERNEL),
    "kernel_matmul +grad": lambda library, x, y: with_gradient(
        lambda z: library.kernel_matmul(z, y, y[:, :1], KERNEL), x
    ),
    "mmd2": lambda library, x, y: library.mmd2(x, y, KERNEL).expand(len(x)),
    "mmd2 +grad": lambda library, x, y: with_gradient(lambda z: library.mmd2(z, y, KERNEL), x),
}


@functools.lru_cache(maxsize=1)
def samples(n: int, m: int, d: int) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = torch.randn(n + m, d, generator=torch.Generator().manual_seed(0)).split([n, m])
    return x, y + 0.3


def join(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)


def compute(name: str, shape: tuple[int, int, int], sharded: bool) -> torch.Tensor:
    if not sharded:
        return CALLS[name](pk, *samples(*shape))
    return CALLS[name](pk.distributed, *[sample.chunk(RANKS)[dist.get_rank()] for sample in samples(*shape)])


@functools.cache
def workers() -> list[ProcessPoolExecutor]:
    context, (handle, store) = multiprocessing.get_context("spawn"), tempfile.mkstemp()
    os.close(handle)
    return [ProcessPoolExecutor(1, context, join, (rank, store)) for rank in range(RANKS)]


def contest(name: str, shape: tuple[int, int, int]) -> Contest:
    expected = functools.cache(lambda: CALLS[name](pk, *[sample.double() for sample in samples(*shape)]))

    def on(count: int) -> torch.Tensor:
        futures = [worker.submit(compute, name, shape, count > 1) for worker in workers()[:count]]
        return torch.cat([future.result() for future in futures])

    return Contest(
        ours=lambda: on(RANKS),
        usual={"one thread": lambda: on(1)},
        error=lambda result: scaled_error(result, expected()),
        tolerance=1e-4,
    )


SHAPES = [
    ("knn, k = 10", (4000, 200_000, 32)),
    # Each shard is searched from scratch, which shows when shards are short.
    ("knn, k = 10", (24_000, 24_000, 32)),
    ("kernel_matmul", (24_000, 24_000, 32)),
    ("kernel_matmul +grad", (16_000, 16_000, 32)),
    ("mmd2", (16_000, 16_000, 32)),
    ("mmd2 +grad", (10_000, 10_000, 32)),
]
WORKLOADS = [
    Speed("{}, 2 ranks, {:,} and {:,} rows, d = {}".format(name, *shape), 1.7, functools.partial(contest, name, shape))
    for name, shape in SHAPES
]
