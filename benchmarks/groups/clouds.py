"""Radius searches, sets of different sizes, and point clouds.

A radius search's error is the share of a few queries' pairs that it gets wrong. That of farthest points is how much
nearer a choice is than the farthest row.
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import pairkit as pk
from benchmarks import data
from benchmarks.groups.neighbors import exact_distances, minilm, random, surface
from benchmarks.reference import EPS, relative_error, some_rows
from benchmarks.search_peers import LEAF_SIZES, load_faiss
from benchmarks.workloads import MIB, Contest, Memory, Speed, TimeRatio

RANGE_SEARCH = "FAISS range_search"


def cube(n):
    return torch.rand(n, 3)


def radius_for(x, y, neighbors):
    """Within which a query has so many rows, on average."""
    distances = torch.cdist(x[:: len(x) // 64].double(), y.double())
    return distances.flatten().kthvalue(len(distances) * (neighbors + (x is y))).values.item()


def wrong_pairs(x, y, r):
    """The error of a function that gives (queries, rows) from a result. Pairs within rounding of r do not count."""
    numbers, exact = some_rows(torch.arange(len(x))[:, None], 4)[:, 0], exact_distances(x, y)

    def error(result):
        queries, rows = (torch.as_tensor(np.asarray(part).astype(np.int64)) for part in result())
        found = torch.stack([torch.bincount(rows[queries == number], minlength=len(y)) for number in numbers])
        is_clear = ((exact - r).abs() > 1e-4 * r) & (exact > 0)
        return (((found != (exact <= r)) & is_clear).sum() / (exact <= r).sum()).item()

    return error


def pairs_of(call, convert):
    """The conversion to pairs is not timed."""
    return lambda: partial(convert, call())


def narrow_radius(draw, n, neighbors=30):
    from scipy.spatial import KDTree
    from vesin import NeighborList

    x = draw(n)
    r, wide, workers = radius_for(x, x, neighbors), x.double().numpy(), torch.get_num_threads()

    lists = NeighborList(cutoff=r, full_list=True)
    peers = {
        "vesin": pairs_of(lambda: lists.compute(wide, np.zeros((3, 3)), False, "ijd", copy=False), lambda p: p[:2]),
        "SciPy query_pairs, one way and without distances": pairs_of(
            lambda: KDTree(wide, balanced_tree=False).query_pairs(r, output_type="ndarray"),
            lambda pairs: np.concatenate([pairs, pairs[:, ::-1]]).T,
        ),
    }
    usual = pairs_of(
        lambda: KDTree(wide).query_ball_point(wide, r, workers=workers),
        lambda found: (np.repeat(np.arange(n), [len(own) for own in found]), np.concatenate(found)),
    )
    ours = pairs_of(lambda: pk.radius(x, r=r), lambda found: found.edge_index().flip(0))
    return Contest(ours, {"SciPy query_ball_point": usual}, wrong_pairs(x, x, r), 0, peers, own_threads=True)


def wide_radius(load, neighbors=30):
    x, y = load()
    r = radius_for(x, y, neighbors)
    index = load_faiss().IndexFlatL2(x.shape[1])
    index.add(y.numpy())
    right = torch.cat([y, y.square().sum(1, keepdim=True) / -2], 1)

    def by_products():
        left, least, found = F.pad(x, (0, 1), value=1), (x.square().sum(1, keepdim=True) - r * r) / 2, []
        for first in range(0, len(x), 128):
            inside = (left[first : first + 128] @ right.T >= least[first : first + 128]).numpy()
            found.append(np.flatnonzero(inside) + first * len(y))
        return np.divmod(np.concatenate(found), len(y))

    by_faiss = pairs_of(
        lambda: index.range_search(x.numpy(), r * r),
        lambda found: (np.repeat(np.arange(len(x)), np.diff(found[0].astype(np.int64))), found[2]),
    )
    ours = pairs_of(lambda: pk.radius(x, y, r=r), lambda found: found.edge_index().flip(0))
    skilled = {"blocked matmul + nonzero": pairs_of(by_products, tuple)}
    return Contest(ours, {RANGE_SEARCH: by_faiss}, wrong_pairs(x, y, r), 0, skilled, own_threads=True)


def uneven(sets, fewest, most, d=3):
    lengths = torch.randint(fewest, most + 1, (sets,))
    return torch.randn(sets, most, d), lengths, torch.arange(most) < lengths[:, None]


def ragged_knn(sets, fewest, most, d, is_flat, k=6):
    points, lengths, is_real = uneven(sets, fewest, most, d)
    flat, batch = points[is_real], torch.repeat_interleave(lengths)
    is_out = ~is_real[:, None] | torch.eye(most, dtype=torch.bool)

    def ours():
        return pk.knn(pk.Ragged(flat, batch=batch) if is_flat else pk.Ragged(points, lengths=lengths), k=k).distances

    def padded(x=points, **options):
        return torch.cdist(x, x, **options).masked_fill_(is_out, torch.inf).topk(k, largest=False).values

    def by_products():
        squares = points.square().sum(-1).masked_fill_(~is_real, torch.inf)
        scores = torch.baddbmm(squares[:, None], points, points.mT, alpha=-2)
        scores.diagonal(0, 1, 2).fill_(torch.inf)
        return scores.topk(k, largest=False).values.add_(squares[..., None]).sqrt_()

    exact = padded(points.double(), compute_mode="donot_use_mm_for_euclid_dist")[is_real]

    def error(distances):
        return relative_error(distances if distances.ndim == 2 else distances[is_real], exact)

    return Contest(ours, {"padded cdist + topk": padded}, error, 32 * EPS, {"padded matmul + topk": by_products})


def farthest(load, k):
    import torch_quickfps

    x = load()

    def by_torch():
        chosen, nearest = [torch.zeros(len(x), dtype=torch.int64)], torch.full(x.shape[:2], torch.inf)
        turned, sets = x.mT.contiguous(), torch.arange(len(x))
        for _ in range(k - 1):
            torch.minimum(nearest, (turned - x[sets, chosen[-1], :, None]).square_().sum(1), out=nearest)
            chosen.append(nearest.argmax(-1))
        return torch.stack(chosen, -1)

    def error(chosen):
        points = x[0].double()
        reach = torch.cdist(points[chosen[0, :64]], points).cummin(0).values[:-1]
        return relative_error(reach.gather(1, chosen[0, 1:64, None])[:, 0], reach.amax(1))

    def by_buckets(height):
        return torch_quickfps.sample(x, k, h=height, start_idx=0, return_points=False)

    peers = {f"torch-quickfps, height {h}": partial(by_buckets, h) for h in (3, 5, 7, 9) if 2**h <= x.shape[1] // 8}
    return Contest(partial(pk.farthest_points, x, k), {"a torch loop": by_torch}, error, 64 * EPS, peers)


def chamfer(draw, sets=32, fewest=1000, most=3000):
    from pykdtree.kdtree import KDTree

    lengths = torch.randint(fewest, most + 1, (2, sets))
    x, y = (torch.cat([draw(n) for n in own.tolist()]).requires_grad_() for own in lengths)
    batches, (first, second) = [torch.repeat_interleave(own) for own in lengths], lengths.tolist()

    def with_gradients(values):
        return values.detach(), *torch.autograd.grad(values.sum(), (x, y))

    def ours():
        return with_gradients(pk.chamfer_distance(pk.Ragged(x, batch=batches[0]), pk.Ragged(y, batch=batches[1])))

    def one_way(queries, rows, sizes, batch, leaf):
        """Only the search is in the loop."""
        pairs = zip(queries.detach().split(sizes[0]), rows.detach().split(sizes[1]), strict=True)
        found = [KDTree(b.numpy(), leaf).query(a.numpy(), sqr_dists=True)[1] for a, b in pairs]
        starts = np.repeat(np.cumsum([0, *sizes[1][:-1]]), sizes[0])
        squares = (queries - rows.index_select(0, torch.from_numpy(np.concatenate(found) + starts))).square().sum(-1)
        return squares.new_zeros(sets).index_add(0, batch, squares) / torch.tensor(sizes[0])

    def by_trees(leaf):
        there = one_way(x, y, (first, second), batches[0], leaf)
        return with_gradients(there + one_way(y, x, (second, first), batches[1], leaf))

    def dense(wide=torch.float32):
        matrices = (torch.cdist(a.to(wide), b.to(wide)) for a, b in zip(x.split(first), y.split(second), strict=True))
        return torch.stack([d.amin(0).square().mean() + d.amin(1).square().mean() for d in matrices])

    with torch.no_grad():
        exact = dense(torch.float64)
    peers = {f"a loop over pykdtree, leaves of {leaf}": partial(by_trees, leaf) for leaf in LEAF_SIZES}
    usual = dict([peers.popitem()])
    return Contest(ours, usual, lambda result: relative_error(result[0], exact), 32 * EPS, peers, own_threads=True)


def sinkhorn(load):
    from geomloss import SamplesLoss

    x, y = load()
    x, loss = x.clone().requires_grad_(), SamplesLoss("sinkhorn", blur=0.05, backend="tensorized")
    exact = cache(lambda: loss(x.detach().double(), y.double()))

    def with_gradient(divergence):
        value = divergence(x, y)
        return value.detach(), *torch.autograd.grad(value, x)

    ours = partial(with_gradient, partial(pk.sinkhorn_divergence, tol=None))
    return Contest(
        ours, {"GeomLoss": partial(with_gradient, loss)}, lambda result: relative_error(result[0], exact()), 1e-4
    )


def two_cubes(n, d):
    return lambda: (torch.rand(n, d), torch.rand(n, d) + 0.2)


def sinkhorn_with_gradients(n):
    x, y = torch.rand(n, 3, requires_grad=True), torch.rand(n, 3, requires_grad=True)
    return lambda: pk.sinkhorn_divergence(x, y, 0.5, tol=None).backward()


def one_radius(n, m, d, r):
    return partial(pk.radius, torch.rand(n, d), torch.rand(m, d), r=r)


def radius_memory(n, m, d, r, pairs):
    """`pairs` is a little below their number."""
    limit = (2 * (12 * pairs + 8 * n) + (3 if d <= 8 else 0.3) * (n + m) * d * 4) / MIB + 32
    return Memory(f"radius, {n:,} × {m:,}, d = {d}, over {pairs:,} pairs", limit, partial(one_radius, n, m, d, r))


def filtered(d, name=""):
    x, y = torch.randn(2048, d), torch.randn(65_536, d)
    filters = {
        "mask": torch.rand(len(y)) < 0.5,
        "exclude": (torch.randint(10, (len(x),)), torch.randint(10, (len(y),))),
    }
    return partial(pk.knn, x, y, 10, **{name: filters[name]} if name else {})


def sums_over(lengths):
    x = pk.Ragged(torch.randn(sum(lengths), 3), batch=torch.repeat_interleave(torch.tensor(lengths)))
    return partial(pk.kernel_logsumexp, x, None, pk.RBF())


WORKLOADS = [
    *(
        Speed(
            f"radius, one set of {n:,} {where}, d = 3, {k} neighbors each",
            None,
            partial(narrow_radius, draw, n, k),
            2.5,
        )
        for n, where, draw, k in [
            (100_000, "in a cube", cube, 30),
            (100_000, "on a surface", surface, 30),
            (20_001, "in a cube", cube, 100),
        ]
    ),
    *(
        Speed(f"radius, {name}, 30 neighbors each", 3.5, partial(wide_radius, load))
        for name, load in [
            ("2048 × 65,536, d = 128", random(2048, 65_536, 128)),
            ("2048 × 14,000 MiniLM embeddings", minilm),
        ]
    ),
    Speed("Ragged knn, k = 6, 1024 padded sets of 10–60, d = 3", 4, partial(ragged_knn, 1024, 10, 60, 3, False)),
    Speed("Ragged knn, k = 6, 1024 flat sets of 10–60, d = 3", 4, partial(ragged_knn, 1024, 10, 60, 3, True)),
    Speed("Ragged knn, k = 6, 301 flat sets of 7–150, d = 32", 4, partial(ragged_knn, 301, 7, 150, 32, True)),
    *(
        Speed(f"farthest_points, {name}", None, partial(farthest, load, k), 1.5)
        for name, load, k in [
            ("1024 of 100,000 in a cube", lambda: cube(100_000)[None], 1024),
            ("1024 of 100,000 on a surface", lambda: surface(100_000)[None], 1024),
            ("32 sets, 512 of 4096 in a cube", lambda: torch.rand(32, 4096, 3), 512),
            ("32 sets, 512 of 4096 on a surface", lambda: surface(32 * 4096).view(32, -1, 3), 512),
        ]
    ),
    Speed(
        "farthest_points, 256 of 4096 MiniLM embeddings", None, partial(farthest, lambda: data.embeddings()[None], 256)
    ),
    *(
        Speed(f"chamfer_distance +grad, 32 sets of 1000–3000 {where}", None, partial(chamfer, draw), 2)
        for where, draw in (("in a cube", cube), ("on a surface", surface))
    ),
    *(
        Speed(f"sinkhorn_divergence +grad, tol=None, {name}", target, partial(sinkhorn, load))
        for name, load, target in [
            ("2048², d = 3", two_cubes(2048, 3), 15),
            ("2048², d = 64", two_cubes(2048, 64), 3),
            ("900 × 897 digits", lambda: data.digits().split(900), 3),
        ]
    ),
    *(
        TimeRatio(
            f"knn, 2048 × 65,536, d = {d}, {what}", "no filter", None, partial(filtered, d, name), partial(filtered, d)
        )
        for d in (3, 128)
        for name, what in (("mask", "half masked"), ("exclude", "excluding one of 10 labels"))
    ),
    TimeRatio(
        "Ragged kernel_logsumexp, a set of 4000 and 400 of 100",
        "20 sets of 1000",
        None,
        partial(sums_over, [4000] + [100] * 400),
        partial(sums_over, [1000] * 20),
    ),
    radius_memory(1_000_000, 1_000_000, 3, 0.0193, 29_000_000),
    radius_memory(2048, 262_144, 384, 7.1, 55_000),
    Memory("sinkhorn_divergence +grad, 50,000², d = 3", 128, partial(sinkhorn_with_gradients, 50_000)),
]
