"""Searches give the indices of 10 neighbors, unless they name k.

The error is how much farther they are than the nearest rows.
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import pairkit as pk
from benchmarks import data
from benchmarks.reference import EPS, direct, relative_error, some_rows
from benchmarks.search_peers import (
    FAISS,
    by_built_scipy_tree,
    by_built_tree,
    by_cdist,
    by_largest_products,
    by_new_scipy_tree,
    by_new_tree,
    by_products,
    by_sklearn,
    faiss_search,
)
from benchmarks.workloads import MIB, Contest, Memory, Speed, TimeRatio
from pairkit import _native

# The targets for wide points are half as high where the processor has no VNNI.
SHARE = 1 if getattr(_native.module, "BYTE_PRODUCTS", "") == "32-bit sums" else 0.5


def excess(exact_rows, k):
    """`exact_rows` gives the true distances from a few of the queries to every row."""
    exact = cache(exact_rows)

    def error(indices):
        chosen = some_rows(torch.from_numpy(np.asarray(indices).astype(np.int64)).reshape(len(indices), -1), 4)
        # A search of one set through a peer also finds the query itself, first.
        return relative_error(exact().gather(-1, chosen[:, -k:]), exact().topk(k, largest=False).values)

    return error


def exact_distances(x, y):
    return torch.cat([direct(some_rows(x, 4), block) for block in y.split(1024)], -1)


def random(n, m, d, draw=torch.randn):
    return lambda: (draw(n, d), draw(m, d))


def minilm():
    return data.embeddings(16_048).split([2048, 14_000])


def surface(n):
    """A crumpled sphere."""
    directions = F.normalize(torch.randn(n, 3))
    return directions * (1 + 0.2 * (5 * directions).sin().prod(-1, keepdim=True))


def searcher(x, y, k, indexed, metric=None):
    index = cache(lambda: pk.Index(y, metric=metric))
    return lambda: (index().knn(x, k) if indexed else pk.knn(x, y, k, metric=metric)).indices


def knn(load, usual=by_cdist, skilled=by_products, k=10, indexed=False):
    x, y = load()
    return Contest(
        searcher(x, y, k, indexed),
        usual(x, y, k),
        excess(partial(exact_distances, x, y), k),
        64 * EPS,
        skilled(x, y, k),
        own_threads=True,
    )


def one_set(load, k, usual=by_cdist, skilled=by_products):
    x = load()

    def to_others():
        itself = some_rows(torch.arange(len(x))[:, None], 4)
        return exact_distances(x, x).scatter_(1, itself, torch.inf)

    return Contest(
        lambda: pk.knn(x, k=k).indices,
        usual(x, x, k + 1),
        excess(to_others, k),
        64 * EPS,
        skilled(x, x, k + 1),
        own_threads=True,
    )


def largest_products(load, metric, k=10, indexed=False):
    """For cosine, the peers are given rows that were normalised beforehand."""
    x, y = load()
    prepare = F.normalize if metric == "cosine" else torch.clone

    def exact():
        queries = prepare(some_rows(x, 4).double())
        products = torch.cat([queries @ prepare(block.double()).T for block in y.split(1024)], -1)
        return 2 * products.abs().max() - products

    peers = by_largest_products(x, prepare(y), k)
    usual = {"matmul + topk": peers.pop("matmul + topk")}
    return Contest(searcher(x, y, k, indexed, metric), usual, excess(exact, k), 64 * EPS, peers, own_threads=True)


def hamming(n, m, d, metric, k=10):
    x, y = torch.randint(2, (n + m, d), dtype=torch.bool).split([n, m])
    packed, signs = [np.packbits(side.numpy(), 1) for side in (x, y)], cache(lambda: 2.0 * y - 1)
    return Contest(
        searcher(*(packed if metric == "bit_hamming" else (x, y)), k, False, metric),
        {"matmul of signs + topk": lambda: ((2.0 * x - 1) @ signs().T).topk(k).indices},
        excess(lambda: torch.stack([(row != y).sum(-1) for row in some_rows(x, 4)]).double(), k),
        0,
        {"FAISS binary": faiss_search(*packed, k, "IndexBinaryFlat", 8)},
        own_threads=True,
    )


def in_a_cube(n):
    return partial(pk.knn, torch.rand(n, 3), k=16)


def one_search(metric, n, m, d, dtype):
    x, y = (torch.randint(2 if dtype is torch.bool else 256, (rows, d), dtype=dtype) for rows in (n, m))
    return partial(pk.knn, x, y, 10, metric=metric)


def search_memory(metric, n, m, d, dtype=torch.float32):
    points, kind = (n + m) * d * dtype.itemsize, "" if dtype is torch.float32 else f" of {str(dtype)[6:]}"
    limit = (12 * 10 * n + (3 if d <= 8 else 0.3) * points) / MIB + 32
    return Memory(f"{metric} knn, {n:,} × {m:,}, d = {d}{kind}", limit, partial(one_search, metric, n, m, d, dtype))


def knn_with_gradients(n, d):
    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d, requires_grad=True)
    return lambda: pk.knn(x, y, 10).distances.sum().backward()


WIDE = [
    ("2048 × 65,536, d = 128", random(2048, 65_536, 128), 4),
    ("1024 × 65,536, d = 768", random(1024, 65_536, 768), 3.3),
    ("2048 × 14,000 MiniLM embeddings", minilm, 3.3),
]
TREES = by_new_scipy_tree, by_new_tree
WORKLOADS = [
    Speed("knn, 2048 × 65,536, d = 16", 3, partial(knn, random(2048, 65_536, 16)), None, FAISS),
    *(Speed(f"knn, {name}", target * SHARE, partial(knn, load), None, FAISS) for name, load, target in WIDE),
    *(
        Speed(f"{metric} knn, {name}", target * SHARE, partial(largest_products, load, metric), None, FAISS)
        for metric in ("cosine", "negative_dot")
        for name, load, target in WIDE
    ),
    Speed("knn, 1 × 262,144, d = 128", 2, partial(knn, random(1, 262_144, 128)), target_peer=FAISS),
    Speed("knn, k = 100, 1999 × 50,001, d = 100", None, partial(knn, random(1999, 50_001, 100), k=100)),
    Speed("knn, k = 1, 100,000 × 256, d = 16", None, partial(knn, random(100_000, 256, 16), k=1), 1.5),
    Speed("knn, k = 1, 90,001 × 199, d = 21", None, partial(knn, random(90_001, 199, 21), k=1), 1.5),
    Speed("knn, one set of 1797 digits", None, partial(one_set, data.digits, 10)),
    Speed("knn, one set of 4096 MiniLM embeddings", None, partial(one_set, data.embeddings, 10)),
    Speed(
        "knn, one set of 20,000 patches of photographs, d = 192",
        None,
        partial(one_set, partial(data.patches, 20_000, 8), 10),
    ),
    *(
        Speed(
            f"cosine {'Index.knn' if indexed else 'knn'}, {n} × 262,144, d = 384",
            None,
            partial(largest_products, random(n, 262_144, 384), "cosine", indexed=indexed),
            2.5 if indexed else 0.9,
        )
        for indexed in (False, True)
        for n in (1, 8, 21, 64)
    ),
    *(
        Speed(f"{metric} knn, 512 × 65,536, 1024 {unit}", None, partial(hamming, 512, 65_536, 1024, metric), 1.5)
        for metric, unit in (("hamming", "booleans"), ("bit_hamming", "bits"))
    ),
    *(
        Speed(
            f"knn, 2048 × 65,536, d = {d}, beside scikit-learn", None, partial(knn, random(2048, 65_536, d), by_sklearn)
        )
        for d in (16, 128)
    ),
    *(
        Speed(f"knn, k = 16, one set of {n:,} {where}, d = 3", None, partial(one_set, partial(draw, n), 16, *TREES), 3)
        for n in (2048, 100_000, 1_000_000)
        for where, draw in (("in a cube", lambda n: torch.rand(n, 3)), ("on a surface", surface))
    ),
    Speed(
        "knn, k = 1, 100,000² in a cube, d = 3",
        None,
        partial(knn, random(100_000, 100_000, 3, torch.rand), *TREES, 1),
        2,
    ),
    Speed("knn, 32,768² in a cube, d = 6", None, partial(knn, random(32_768, 32_768, 6, torch.rand), *TREES), 3),
    Speed("knn, 2048 × 65,536, d = 3", None, partial(knn, random(2048, 65_536, 3), *TREES)),
    *(
        Speed(
            f"Index.knn, 2048 × 65,536, d = {d}",
            None,
            partial(knn, random(2048, 65_536, d), by_built_scipy_tree, by_built_tree, indexed=True),
        )
        for d in (3, 10)
    ),
    *(
        TimeRatio(
            f"knn, k = 16, one set of {10 * n:,}, d = 3",
            f"{n:,}",
            12,
            partial(in_a_cube, 10 * n),
            partial(in_a_cube, n),
        )
        for n in (10_000, 100_000)
    ),
    Memory("knn +grad, 100,000², d = 16", 128, partial(knn_with_gradients, 100_000, 16)),
    search_memory("euclidean", 2048, 262_144, 384),
    search_memory("cosine", 1, 262_144, 384),
    search_memory("cosine", 2048, 262_144, 384),
    search_memory("negative_dot", 2048, 262_144, 384),
    search_memory("euclidean", 1_000_000, 4_000_000, 3),
    search_memory("hamming", 512, 262_144, 1024, torch.bool),
    search_memory("bit_hamming", 512, 1_000_000, 128, torch.uint8),
]
