import os
from functools import partial

import torch

import pairkit as pk
from benchmarks.harness import Contest, Memory, Speed
from benchmarks.reference import EPS, direct, relative_error, scaled_error, some_rows

BOOLEAN = ("dice", "hamming", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")
REAL = ("braycurtis", "canberra", "chebyshev", "cityblock", "correlation", "cosine", "euclidean", "jensenshannon")
REAL += ("mahalanobis", "minkowski", "seuclidean", "sqeuclidean")


def faiss_search(x, y, k):
    # The OpenBLAS in FAISS's wheel takes recent processors for old ones, and then runs at a quarter of its speed.
    if core := {"AVX512": "SkylakeX", "AVX2": "Haswell"}.get(torch.backends.cpu.get_cpu_capability()):
        os.environ.setdefault("OPENBLAS_CORETYPE", core)
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(y.shape[-1])
    index.add(y.numpy())
    return "FAISS exact", lambda: index.search(x.numpy(), k)


def sklearn_search(x, y, k):
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(y.numpy())
    return "scikit-learn brute force", lambda: search.kneighbors(x.numpy())


def tree_search(x, y, k):
    from scipy.spatial import KDTree

    workers = torch.get_num_threads()
    return "SciPy k-d tree, with its build", lambda: KDTree(y.numpy()).query(x.numpy(), k, workers=workers)


def built_tree_search(x, y, k):
    from scipy.spatial import KDTree

    tree, workers = KDTree(y.numpy()), torch.get_num_threads()
    return "SciPy k-d tree, already built", lambda: tree.query(x.numpy(), k, workers=workers)


def knn(n, m, d, peer=faiss_search, k=10):
    x, y = torch.randn(n, d), torch.randn(m, d)
    exact = torch.cat([direct(some_rows(x, 4), block) for block in y.split(1024)], -1)
    least = exact.topk(k, largest=False).values
    return Contest(
        lambda: pk.knn(x, y, k),
        dict([peer(x, y, k)]),
        # How much farther the chosen rows are than the nearest ones.
        lambda found: relative_error(exact.gather(-1, some_rows(torch.as_tensor(found[1]), 4)), least),
        64 * EPS,
        flops=2 * n * m * d,
        bytes=x.nbytes + y.nbytes,
    )


def metric(name, n, d):
    from scipy.spatial import distance

    x, y = torch.rand(2, n, d, dtype=torch.float64)
    if name in BOOLEAN:
        x, y = x.round(), y.round()
    options = {"p": 3} if name == "minkowski" else {}
    peer = partial(distance.cdist, x.numpy(), y.numpy(), name, **options)
    expected = torch.from_numpy(peer())
    return Contest(
        lambda: pk.cdist(x, y, metric=name, **options),
        {"SciPy": peer},
        lambda result: scaled_error(torch.as_tensor(result), expected),
        1e-12,
        flops=4 * n * n * d,
        bytes=8 * n * n,
    )


def knn_with_gradients(n, d):
    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d, requires_grad=True)
    return lambda: pk.knn(x, y, 10).distances.sum().backward()


WORKLOADS = [
    *(
        Speed(f"knn, k = 10, 2048 × 65,536, d = {d}", target, partial(knn, 2048, 65_536, d))
        for d, target in ((16, 3), (128, 1.4), (768, 1.1))
    ),
    Speed("knn, k = 10, 1 × 262,144, d = 128", 2, partial(knn, 1, 262_144, 128)),
    Speed("knn, k = 100, 1999 × 50,001, d = 100", None, partial(knn, 1999, 50_001, 100, k=100)),
    *(
        Speed(f"knn, k = 10, 2048 × 65,536, d = {d}, beside {name}", None, partial(knn, 2048, 65_536, d, peer))
        for d, name, peer in (
            (16, "scikit-learn", sklearn_search),
            (128, "scikit-learn", sklearn_search),
            (3, "a new tree", tree_search),
            (3, "a built tree", built_tree_search),
            (10, "a built tree", built_tree_search),
        )
    ),
    *(
        Speed(
            f"metric {name}{', p = 3' * (name == 'minkowski')}, float64, 1024², d = 128",
            3,
            partial(metric, name, 1024, 128),
        )
        for name in sorted(REAL + BOOLEAN)
    ),
    Memory("knn +grad, k = 10, 100,000², d = 16", 128, partial(knn_with_gradients, 100_000, 16)),
]
