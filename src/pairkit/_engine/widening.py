"""`Within` on any back end, as searches for ever more of the nearest."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from pairkit._backends.queries import of_queries
from pairkit._engine.request import Request
from pairkit._inputs.dtypes import computing_dtype
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.searches import Nearest, Within

# The first search asks for so many rows, and each further one for so many times as many.
_FIRST, _GROWTH = 32, 4
# The pairs that one search may give.
_BLOCK = 2**23


def by_nearest(operation: Operation, backend: str, counts: Tensor, most_pairs: int) -> tuple[Tensor, Tensor] | None:
    """A query whose last neighbor is still within its radius asks again, for more."""
    within, (*_, n, _) = cast(Within, operation.reduction), counts.shape
    by_entry, enough = counts.view(-1, n), within.most + (operation.x2 is None)
    waiting, k, parts = torch.arange(n, device=counts.device), _FIRST, []
    while waiting.numel():
        k, unfinished = min(k, enough), []
        for queries, indices, distances, inside in _searches(operation, backend, waiting, k):
            again = inside[..., -1].any(0) & (k < enough)
            if operation.x2 is None:
                inside &= indices != queries.unsqueeze(-1)
            inside &= inside.cumsum(-1) <= within.most
            by_entry[:, queries] = inside.sum(-1)
            if counts.sum() > most_pairs:
                return None
            if not within.sort:
                indices, order = indices.sort(-1)
                distances, inside = distances.gather(-1, order), inside.gather(-1, order)
            inside &= ~again.unsqueeze(-1)
            parts.append((queries[~again], indices[inside], distances[inside].to(operation.dtype)))
            unfinished.append(queries[again])
        waiting, k = torch.cat(unfinished), k * _GROWTH
    return _in_order(parts, by_entry)


def _searches(operation: Operation, backend: str, waiting: Tensor, k: int) -> Iterator[tuple[Tensor, ...]]:
    """Some queries at a time, and as (entries, queries, k) their nearest, the distances and which are within."""
    rows = Points(operation.second.data)
    dtype = computing_dtype(operation.x1.data, rows.data)
    for queries in waiting.split(max(_BLOCK // (k * torch.Size(operation.batch()).numel()), 1)):
        own = of_queries(operation, itemgetter((..., queries, slice(None)))).tensors()
        search = Nearest(k, own["radii"]).holding(own)
        pairs = operation.pairs.of_rows(queries)
        finding = Operation(Points(own["x1"]), rows, pairs, operation.measure, None, search, torch.int64)
        (indices,) = Request(finding, backend).execute()
        measuring = replace(finding, pairs=Listed(indices.clamp(min=0)), reduction=DENSE, dtype=dtype)
        (distances,) = Request(measuring, backend).execute()
        inside = (indices >= 0) & (distances <= own["radii"])
        yield queries, *[tensor.reshape(-1, *tensor.shape[-2:]) for tensor in (indices, distances, inside)]


def _in_order(parts: list[tuple[Tensor, Tensor, Tensor]], counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each part is some queries and what they found, entry by entry."""
    ends, total = counts.flatten().cumsum(0).view_as(counts), int(counts.sum())
    indices, distances = parts[0][1].new_empty(total), parts[0][2].new_empty(total)
    while parts:
        queries, found, measured = parts.pop()
        own = counts[:, queries].flatten()
        shifts = (ends[:, queries].flatten() - own.cumsum(0)).repeat_interleave(own, output_size=found.shape[0])
        places = shifts.add_(torch.arange(found.shape[0], device=found.device))
        indices[places], distances[places] = found, measured
    return indices, distances
