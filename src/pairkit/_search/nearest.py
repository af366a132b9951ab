"""The k nearest rows, as two operations: one finds them, and a differentiable one measures them."""

import torch
from torch import Tensor

from pairkit._backends.progress import each
from pairkit._engine.request import run
from pairkit._inputs.arguments import as_integer
from pairkit._metrics.comparison import Compared
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL, Listed
from pairkit._pairs.reductions import DENSE, Nearest


def search(
    sides: Compared,
    k: int,
    *,
    with_itself: bool,
    progress: bool = False,
    searched: Points | None = None,
    limits: Tensor | None = None,
    names: tuple[str, str] = ("x1", "x2"),
) -> tuple[Tensor, Tensor]:
    """The distances and the indices. `searched` is a constant that equals the rows, and `limits` are `Nearest`'s."""
    first, second, measure, dtype = sides
    rows = first if second is None else second
    nearest = Nearest(_count(k, rows.count, with_itself, names), limits)
    searched = searched or Points(rows.data.detach())
    queries, candidates = (searched, None) if with_itself else (Points(first.data.detach()), searched)
    fixed = measure if measure.weights is None else measure.holding({"weights": measure.weights.detach()})
    finding = Operation(queries, candidates, ALL, fixed, None, nearest, torch.int64)
    (indices,) = each("knn", [finding], run) if progress else [run(finding)]
    return run(Operation(first, second, Listed(indices), measure, None, DENSE, dtype)), indices


def _count(k: int, rows: int, with_itself: bool, names: tuple[str, str]) -> int:
    k, most = as_integer("k", k), max(rows - int(with_itself), 0)
    if not 1 <= k <= most:
        candidates = f"other rows of {names[0]}" if with_itself else f"rows of {names[1]}"
        raise ValueError(f"k is {k}; it must be between 1 and the number of {candidates}, which is {most}")
    return k
