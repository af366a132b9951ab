"""The search for neighbors: candidates for each point, then one sort by the distances that the caller will see."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pairkit._backends.queries import as_one_set
from pairkit._backends.triton import paired
from pairkit._backends.triton.launch import blocks
from pairkit._backends.triton.measures import measure_code
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.reductions import dense
from pairkit._backends.triton.search import screen, shortlist
from pairkit._backends.triton.spec import computing_dtype
from pairkit._pairs.operation import Operation
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.searches import Nearest

# Up to this many pairs, sorting all the distances takes the fewest launches.
_FEW_PAIRS = 2**22
# With fewer queries, a shortlist would leave most threads idle.
_FEW_QUERIES = 16
# Distances that are sorted at a time.
_SORTED = 2**24


def _ranks(operation: Operation, distances: Tensor) -> Tensor:
    """Integers in their order, with NaN of either sign after the numbers, and room above that."""
    integer, nan = (torch.int64, 0x7FF8 << 48) if distances.dtype is torch.float64 else (torch.int32, 0x7FC0 << 16)
    negative = distances < 0 if measure_code(operation).signed else None
    magnitudes = distances.view(integer).bitwise_and_(torch.iinfo(integer).max).clamp_(max=nan)
    return magnitudes if negative is None else torch.where(negative, -magnitudes, magnitudes, out=magnitudes)


def _order(ranks: Tensor, is_out: Tensor | None) -> Tensor:
    """The places of each line's ranks, the least first, and last those that are out."""
    if is_out is not None:
        ranks.masked_fill_(is_out, torch.iinfo(ranks.dtype).max)
    return ranks.argsort(dim=-1, stable=True)


def _sort_all(operation: Operation, found: Tensor) -> None:
    (n, k), m, dtype = found.shape[-2:], operation.second.count, computing_dtype(operation)
    step = blocks(_SORTED, math.prod(found.shape[:-2]) * m)
    for begin in range(0, n, step):
        block = operation.holding({"x1": operation.x1.data[..., begin : begin + step, :]})
        distances = found.new_empty(*found.shape[:-2], block.x1.count, m, dtype=dtype)
        dense.forward(replace(block, reduction=DENSE, dtype=dtype), distances, may_expand=False)
        admitted = cast(Nearest, operation.reduction).admitted(begin, begin + step)
        is_out = None if admitted is None else admitted.logical_not().expand_as(distances)
        order = _order(_ranks(operation, distances), is_out)[..., :k]
        if is_out is not None:
            order.masked_fill_(is_out.gather(-1, order), -1)
        found[..., begin : begin + step, :] = order


def suits_sorting(operation: Operation, k: int) -> bool:
    n, m, entries = operation.x1.count, operation.second.count, math.prod(operation.batch())
    return (n < _FEW_QUERIES and entries * m <= _SORTED) or 8 * k > m or entries * n * m <= _FEW_PAIRS


def _find(operation: Operation, found: Tensor) -> None:
    operation, found = as_one_set(operation, found)
    if coverage(operation).sets is not None:
        # The other ways measure all pairs.
        shortlist.search(operation, found)
    elif screen.suits(operation, found.shape[-1]):
        shortlist.search(operation, found, screen.search(operation, found))
    elif suits_sorting(operation, found.shape[-1]):
        _sort_all(operation, found)
    else:
        shortlist.search(operation, found)


def ranks_distances(operation: Operation) -> bool:
    return operation.profile is None and not measure_code(operation).is_similarity


def forward(operation: Operation, result: Tensor) -> None:
    # Within one set it finds one more, and leaves out the point itself or else the last.
    (n, k), with_itself = result.shape[-2:], operation.x2 is None
    found = result.new_empty(*result.shape[:-1], k + with_itself)
    # The limits are only a hint, and would not follow the queries into blocks.
    operation = replace(operation, x2=operation.second, reduction=operation.reduction.holding({"limits": None}))
    _find(operation, found)
    # The tiles round differently from the kernel that reports the distances, whose order must hold.
    candidates = found.sort().values
    ranks = _ranks(operation, paired.measure_listed(operation, candidates))
    if with_itself:
        candidates.masked_fill_(candidates == torch.arange(n, device=found.device).unsqueeze(-1), -1)
    torch.gather(candidates, -1, _order(ranks, candidates < 0)[..., :k], out=result)
