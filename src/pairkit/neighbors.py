"""Exact nearest neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._arguments import ArrayLike, as_integer
from pairkit._backends.progress import each
from pairkit._engine.metrics import find_metric
from pairkit._engine.operands import metric_operands
from pairkit._engine.routing import run
from pairkit._formulas.job import Job, second_points


class Neighbors(NamedTuple):
    """The result of :func:`knn`: ``distances`` and int64 ``indices``, each (..., n, k).

    >>> pk.knn(torch.tensor([[0.0]]), torch.tensor([[5.0], [2.0]]))
    Neighbors(distances=tensor([[2.]]), indices=tensor([[1]]))
    """

    distances: Tensor
    indices: Tensor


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
) -> Neighbors:
    """The ``k`` rows of ``x2`` (..., m, d) nearest to each row of ``x1`` (..., n, d), without the n × m matrix.

    Returns ``(distances, indices)``, each (..., n, k) and sorted by distance. Equal rows tie, ties go to the lower
    index, and NaN sorts last. Gradients flow through the chosen pairs. Without ``x2``, the rows of ``x1`` are
    searched and none is its own neighbour. ``p``, ``metric``, ``w``, ``V`` and ``VI`` are as in :func:`cdist`.
    ``progress`` shows a bar on long calls.

    >>> pk.knn(torch.tensor([[0.0], [1.0], [3.0]]), k=2).indices
    tensor([[1, 2],
            [0, 2],
            [1, 0]])
    """
    if isinstance(x2, int):
        raise TypeError(f"x2 is {x2}; it must be points or None. To search within x1, write k={x2}")
    found, with_itself = find_metric(p, metric), x2 is None
    x1, x2, weights, dtype = metric_operands(found, x1, x2, w, V, VI)
    k = _count(k, second_points((x1, x2)).shape[-2], with_itself)
    search = Job("nearest", found.measure, found.p, (), float(k), torch.int64)
    candidates = None if with_itself else second_points((x1, x2)).detach()
    fixed_weights = None if weights is None else weights.detach()
    (indices,) = each("knn" if progress else "", [search], lambda job: run(job, x1.detach(), candidates, fixed_weights))
    chosen = Job("indexed", found.measure, found.p, (), 0.0, dtype)
    return Neighbors(run(chosen, x1, x2, weights, right=indices), indices)


def _count(k: int, rows: int, with_itself: bool) -> int:
    k, most = as_integer("k", k), max(rows - int(with_itself), 0)
    if not 1 <= k <= most:
        candidates = "other rows of x1" if with_itself else "rows of x2"
        raise ValueError(f"k is {k}; it must be between 1 and the number of {candidates}, which is {most}")
    return k
