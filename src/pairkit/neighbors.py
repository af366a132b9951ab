"""Exact nearest neighbors."""

from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._backends.progress import each
from pairkit._engine.request import run
from pairkit._inputs.arguments import ArrayLike, as_integer
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL, Listed
from pairkit._pairs.reductions import DENSE, Nearest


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
    searched and none is its own neighbor. ``p``, ``metric``, ``w``, ``V`` and ``VI`` are as in :func:`cdist`.
    ``progress`` shows a bar on long calls.

    >>> pk.knn(torch.tensor([[0.0], [1.0], [3.0]]), k=2).indices
    tensor([[1, 2],
            [0, 2],
            [1, 0]])
    """
    if isinstance(x2, int):
        raise TypeError(f"x2 is {x2}; it must be points or None. To search within x1, write k={x2}")
    first, second, measure, dtype = compared(find_metric(p, metric), x1, x2, w, V, VI)
    database = first if second is None else second
    nearest = Nearest(_count(k, database.count, with_itself=x2 is None))
    candidates = None if x2 is None else Points(database.data.detach())
    fixed = measure if measure.weights is None else measure.holding({"weights": measure.weights.detach()})
    search = Operation(Points(first.data.detach()), candidates, ALL, fixed, None, nearest, torch.int64)
    (indices,) = each("knn", [search], run) if progress else [run(search)]
    return Neighbors(run(Operation(first, second, Listed(indices), measure, None, DENSE, dtype)), indices)


def _count(k: int, rows: int, with_itself: bool) -> int:
    k, most = as_integer("k", k), max(rows - int(with_itself), 0)
    if not 1 <= k <= most:
        candidates = "other rows of x1" if with_itself else "rows of x2"
        raise ValueError(f"k is {k}; it must be between 1 and the number of {candidates}, which is {most}")
    return k
