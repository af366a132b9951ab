"""Other ways to find neighbors. Each maps (queries, rows, k) to calls by name, which give the indices."""

import os
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.peers import blocks

FAISS = "FAISS flat"
LEAF_SIZES = (8, 16, 32)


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

    def by_numpy():
        return torch.from_numpy(F.pad(x, (0, 1), value=1).numpy() @ right().numpy().T).topk(k).indices

    peers = {FAISS: faiss_search(x, y, k), "blocked matmul + " + ("argmax" if k == 1 else "topk"): search}
    return peers | ({"NumPy matmul + topk": by_numpy} if len(x) <= 64 else {})


def by_new_tree(x, y, k):
    from pykdtree.kdtree import KDTree

    def search(leaf):
        return KDTree(y.numpy(), leaf).query(x.numpy(), k, sqr_dists=True)[1]

    return {f"pykdtree with its build, leaves of {leaf}": partial(search, leaf) for leaf in LEAF_SIZES}


def by_built_tree(x, y, k):
    from pykdtree.kdtree import KDTree

    def search(tree):
        return tree.query(x.numpy(), k, sqr_dists=True)[1]

    return {f"pykdtree, built, leaves of {leaf}": partial(search, KDTree(y.numpy(), leaf)) for leaf in LEAF_SIZES}


def by_largest_products(x, y, k):
    """For cosine, the rows of y must be unit vectors."""

    def by_blocks(product):
        return torch.cat([product(x[rows]).topk(k).indices for rows in blocks(len(x), len(y), 2**24)])

    return {
        FAISS: faiss_search(x, y, k, "IndexFlatIP"),
        "matmul + topk": partial(by_blocks, lambda rows: rows @ y.T),
        "turned matmul + topk": partial(by_blocks, lambda rows: (y @ rows.T).T),
        "NumPy matmul + topk": partial(by_blocks, lambda rows: torch.from_numpy(rows.numpy() @ y.numpy().T)),
    }
