"""Nearest neighbors among sharded rows."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pairkit._dispatch.floats import HOST
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number, as_tensor, device_of
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.points import as_bit_rows, as_points
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._search.nearest import nearest
from pairkit._search.scope import Scope
from pairkit.distributed._agreement import Described, agreeing, fingerprint
from pairkit.distributed._ring import Shard
from pairkit.neighbors import Neighbors


@torch.no_grad()
def knn(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    k: int = 1,
    *,
    p: float = 2.0,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    progress: bool = False,
    group: ProcessGroup | None = None,
) -> Neighbors:
    """The nearest neighbors of this rank's queries among the rows of all the ranks.

    Every rank of the group must call it. All arguments but `x1`, `x2` and `progress` must be equal on all ranks.

    Formula:
        ```text
        out = pairkit.knn(x1, X2, k),  where X2 is every rank's x2, joined in rank order
        ```

    Args:
        x1: This rank's queries, `(..., n, d)`.
        x2: This rank's part of the database, `(..., m, d)`. With `None`, every rank's `x1` is searched, and no row is
            its own neighbor.
        k: The number of neighbors of each query.
        p: The order of the norm, as in [`pairkit.knn`][pairkit.knn].
        metric: The name of a metric, as in `pairkit.knn`.
        w: Weights of the features, as in `pairkit.knn`.
        V: The variances for `"seuclidean"`. They have no default here, as that would depend on all the data.
        VI: The inverse covariance for `"mahalanobis"`. It has no default here either.
        progress: Whether this rank shows a progress bar. It needs `tqdm`.
        group: The process group, if not the default one.

    Returns:
        `Neighbors(distances, indices)`, each `(..., n, k)`, nearest first. The indices count the rows of all the ranks,
        in rank order. The distances have no gradient.

    Raises:
        ValueError: If `k` is not between 1 and the number of candidates on all the ranks, the metric needs a `V` or
            `VI` that is not given, the ranks disagree on an argument, or any rank's input is invalid. Every rank
            raises.
        TypeError: On every rank, if an argument on any rank has the wrong type.

    Notes:
        - Ties and NaN are ordered as in `pairkit.knn`. The exception is `"mahalanobis"`, where equal rows on different
          ranks tie only to within rounding.

    Examples:
        >>> import tempfile, torch.distributed as dist, pairkit.distributed
        >>> dist.init_process_group("gloo", store=dist.FileStore(tempfile.mktemp(), 1), rank=0, world_size=1)
        >>> pk.distributed.knn(torch.tensor([[0.0], [1.0], [3.0]])).indices.flatten()
        tensor([1, 0, 1])
        >>> dist.destroy_process_group()
    """
    with agreeing("knn", group, progress) as agreement:
        found, k, with_itself = find_metric(p, metric), as_integer("k", k), x2 is None
        options = {"w": w, "V": V, "VI": VI}
        if found.takes in ("V", "VI") and options[found.takes] is None:
            raise ValueError(f"{found.takes} is None; across ranks, metric {found.name!r} needs it to be given")
        if found.reads_bits:
            x1, x2, dtype = as_bit_rows(x1, x2)
        else:
            counts = found.of_booleans is not None and w is None
            x1, x2, dtype = as_points(x1, x2, device=device_of(w, V, VI), needs_a_feature=False, keeps_bytes=counts)
        x2 = x1 if x2 is None else x2
        # One row stands in for each set, so that the metric is checked even if the shards are empty.
        first, second = (x.new_zeros(*x.shape[:-2], 1, x.shape[-1]) for x in (x1, x2))
        compared(found, first, second, w, V, VI)
        agreement.settings |= {"k": k, "metric": found.name, "p": Described(found.measure, repr(as_number("p", p)))}
        for name, given in options.items():
            key = None if given is None else fingerprint(as_tensor(name, given, device_of(given) or HOST))
            agreement.settings[name] = Described(key, "None" if key is None else f"values with checksum {key[1]:x}")
        # Bytes stay so only if every rank has them, and otherwise count as the floats that they become.
        floats = torch.promote_types(dtype, torch.float32)
        for name, side in (("x1", x1), ("x2", None if with_itself else x2)):
            becomes_float = side is not None and not (side.is_floating_point() or found.reads_bits)
            agreement.shard(name, side, dtype=floats if becomes_float else None)
        agreement.result(dtype)
        agreement.fact = x2.shape[-2], x2.dtype
    ring, rows = agreement.ring, [count for count, _ in agreement.facts]
    if any(kind is not x2.dtype for _, kind in agreement.facts):
        x2 = x2.to(floats)
    if not 1 <= k <= (most := max(sum(rows) - with_itself, 0)):
        raise ValueError(
            f"k is {k}; it must be between 1 and the number of candidates on all the ranks, which is {most}"
        )

    # Candidates are compared before they are rounded.
    queries = x1.to(computing_dtype(x1, x2)) if x1.is_floating_point() or x2.is_floating_point() else x1
    # Shards come from this rank down to 0, then from the last rank down. Within each run the newest has the lowest
    # indices, so putting it first settles ties.
    runs: list[list[Neighbors]] = [[], []]

    def visit(step: int, visiting: Shard) -> None:
        source, is_own = ring.behind(step), with_itself and step == 0
        if (count := min(k, rows[source] - is_own)) > 0:
            (visitors,) = visiting
            sides = compared(found, queries, None if is_own else visitors, w, V, VI, searching=True)
            distances, indices = nearest(Scope(sides, is_own), count, limits=_limits(runs[0] + runs[1], k))
            run = runs[source > ring.rank]
            run[:] = [_merged([Neighbors(distances, indices.add_(sum(rows[:source]))), *run], k)]

    ring.circulate([x2], rows, ring.size, visit, "knn" if progress else "")
    distances, indices = _merged(runs[0] + runs[1], k)
    return Neighbors(distances.detach().to(dtype), indices)


def _limits(parts: list[Neighbors], k: int) -> Tensor | None:
    """No row beyond these is among the k nearest. They allow for the rounding of distances that were wider."""
    if sum(part.indices.shape[-1] for part in parts) < k:
        return None
    kth = _merged(parts, k).distances[..., -1:]
    info = torch.finfo(kth.dtype)
    return kth + (info.eps * kth.abs() + info.tiny)


def _merged(parts: list[Neighbors], k: int) -> Neighbors:
    """The k nearest, in order. Ties go to the earlier part."""
    distances, order = torch.cat([part.distances for part in parts], -1).sort(stable=True)
    indices: Tensor = torch.cat([part.indices for part in parts], -1).gather(-1, order[..., :k])
    return Neighbors(distances[..., :k].contiguous(), indices)
