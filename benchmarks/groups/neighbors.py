"""Every search gives the indices of the neighbors. The error is how much farther they are than the nearest rows."""

import os
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import pairkit as pk
from benchmarks import data
from benchmarks.peers import blocks
from benchmarks.reference import EPS, direct, relative_error, some_rows
from benchmarks.workloads import Contest, Memory, Speed

FAISS, NEW_TREE, BUILT_TREE = "FAISS flat", "pykdtree with its build", "pykdtree, built"


def load_faiss():
    # The OpenBLAS in FAISS's wheel takes recent processors for old ones, and then runs slowly.
    if core := {"AVX512": "SkylakeX", "AVX2": "Haswell"}.get(torch.backends.cpu.get_cpu_capability()):
        os.environ.setdefault("OPENBLAS_CORETYPE", core)
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    return faiss


def faiss_search(x, y, k, kind="IndexFlatL2", bits=1):
    @cache
    def index():
        built = getattr(load_faiss(), kind)(bits * y.shape[-1])
        built.add(np.asarray(y))
        return built

    return lambda: index().search(np.asarray(x), k)[1]


def by_cdist(x, y, k):
    def search():
        return torch.cat([torch.cdist(rows, y).topk(k, largest=False).indices for rows in x.split(256)])

    return {"cdist + topk": search}


def by_sklearn(x, y, k):
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(y.numpy())
    return {"scikit-learn brute force": lambda: search.kneighbors(x.numpy(), return_distance=False)}


def by_new_scipy_tree(x, y, k):
    from scipy.spatial import KDTree

    workers = torch.get_num_threads()
    return {"SciPy tree with its build": lambda: KDTree(y.numpy()).query(x.numpy(), k, workers=workers)[1]}


def by_built_scipy_tree(x, y, k):
    from scipy.spatial import KDTree

    tree, workers = KDTree(y.numpy()), torch.get_num_threads()
    return {"SciPy tree, built": lambda: tree.query(x.numpy(), k, workers=workers)[1]}


def by_products(x, y, k):
    """Like an index, the matrix product has the rows' norms beforehand. It takes no root."""
    right = cache(lambda: torch.cat([y, y.square().sum(1, keepdim=True) / -2], 1))

    def search():
        left = F.pad(x, (0, 1), value=1)
        chunks = list(blocks(len(x), len(y), 2**19 if k == 1 else 2**23))
        scores = x.new_empty(chunks[0].stop, len(y))
        found = []
        for rows in chunks:
            block = torch.mm(left[rows], right().T, out=scores[: rows.stop - rows.start])
            # NumPy's argmax is vectorised, and torch's is not.
            found.append(torch.from_numpy(block.numpy().argmax(1, keepdims=True)) if k == 1 else block.topk(k).indices)
        return torch.cat(found)

    return {FAISS: faiss_search(x, y, k), "blocked matmul + " + ("argmax" if k == 1 else "topk"): search}


def by_new_tree(x, y, k):
    from pykdtree.kdtree import KDTree

    return {NEW_TREE: lambda: KDTree(y.numpy()).query(x.numpy(), k, sqr_dists=True)[1]}


def by_built_tree(x, y, k):
    from pykdtree.kdtree import KDTree

    tree = KDTree(y.numpy())
    return {BUILT_TREE: lambda: tree.query(x.numpy(), k, sqr_dists=True)[1]}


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


def knn(n, m, d, usual=by_cdist, skilled=by_products, k=10, draw=torch.randn):
    x, y = draw(n, d), draw(m, d)
    return Contest(
        lambda: pk.knn(x, y, k).indices,
        usual(x, y, k),
        excess(partial(exact_distances, x, y), k),
        64 * EPS,
        skilled(x, y, k),
        own_threads=True,
        flops=2 * n * m * d,
        bytes=x.nbytes + y.nbytes,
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
        flops=2 * len(x) * x.numel(),
    )


def cosine(n, m, d, k=10):
    x, y = torch.randn(n, d), torch.randn(m, d)
    unit = F.normalize(y)

    def exact():
        queries = F.normalize(some_rows(x, 4).double())
        return 1 - torch.cat([queries @ F.normalize(block.double()).T for block in y.split(1024)], -1)

    return Contest(
        lambda: pk.knn(x, y, k, metric="cosine").indices,
        {"normalise, matmul + topk": lambda: (F.normalize(x) @ F.normalize(y).T).topk(k).indices},
        excess(exact, k),
        64 * EPS,
        {
            f"{FAISS} on unit rows": faiss_search(x, unit, k, "IndexFlatIP"),
            "matmul + topk on unit rows": lambda: (x @ unit.T).topk(k).indices,
        },
        own_threads=True,
        flops=2 * n * m * d,
        bytes=y.nbytes,
    )


def hamming(n, m, d, k=10):
    x, y = torch.randint(2, (n + m, d), dtype=torch.bool).split([n, m])
    signs = cache(lambda: 2.0 * y - 1)
    return Contest(
        lambda: pk.knn(x, y, k, metric="hamming").indices,
        {"matmul of signs + topk": lambda: ((2.0 * x - 1) @ signs().T).topk(k).indices},
        excess(lambda: torch.stack([(row != y).sum(-1) for row in some_rows(x, 4)]).double(), k),
        0,
        {"FAISS binary": faiss_search(*(np.packbits(z.numpy(), 1) for z in (x, y)), k, "IndexBinaryFlat", 8)},
        own_threads=True,
    )


def knn_with_gradients(n, d):
    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d, requires_grad=True)
    return lambda: pk.knn(x, y, 10).distances.sum().backward()


WORKLOADS = [
    *(
        Speed(f"knn, k = 10, 2048 × 65,536, d = {d}", target, partial(knn, 2048, 65_536, d), best, FAISS)
        for d, target, best in ((16, 3, None), (128, 1.4, 4), (768, 1.1, 3.3))
    ),
    Speed("knn, k = 10, 1 × 262,144, d = 128", 2, partial(knn, 1, 262_144, 128), target_peer=FAISS),
    Speed("knn, k = 100, 1999 × 50,001, d = 100", None, partial(knn, 1999, 50_001, 100, k=100)),
    Speed("knn, k = 1, 100,000 × 256, d = 16", None, partial(knn, 100_000, 256, 16, k=1), 1.5),
    Speed("knn, k = 10, one set of 1797 digits", None, partial(one_set, data.digits, 10)),
    Speed("knn, k = 10, one set of 4096 MiniLM embeddings", None, partial(one_set, data.embeddings, 10), 3.3),
    Speed("cosine knn, k = 10, 1 × 262,144, d = 384", None, partial(cosine, 1, 262_144, 384), 0.9),
    Speed("Hamming knn, k = 10, 512 × 65,536, 1024 booleans", None, partial(hamming, 512, 65_536, 1024), 1.5),
    *(
        Speed(f"knn, k = 10, 2048 × 65,536, d = {d}, beside {name}", None, partial(knn, 2048, 65_536, d, *peers))
        for d, name, *peers in (
            (16, "scikit-learn", by_sklearn, by_products),
            (128, "scikit-learn", by_sklearn, by_products),
            (3, "a new tree", by_new_scipy_tree, by_new_tree),
            (3, "a built tree", by_built_scipy_tree, by_built_tree),
            (10, "a built tree", by_built_scipy_tree, by_built_tree),
        )
    ),
    *(
        Speed(
            f"knn, k = 16, one set of {n:,} in a cube, d = 3",
            None,
            partial(one_set, partial(torch.rand, n, 3), 16, usual, by_new_tree),
            3,
        )
        for n, usual in ((2048, by_cdist), (100_000, by_new_scipy_tree))
    ),
    Speed(
        "knn, k = 10, 32,768² in a cube, d = 6",
        None,
        partial(knn, 32_768, 32_768, 6, by_new_scipy_tree, by_new_tree, draw=torch.rand),
        3,
    ),
    Memory("knn +grad, k = 10, 100,000², d = 16", 128, partial(knn_with_gradients, 100_000, 16)),
]
