"""Which rows a search admits for each query: those that its mask keeps, and whose labels differ from the query's."""

from typing import Any, NamedTuple, cast

import triton
import triton.language as tl

from pairkit._backends.triton.launch import Batch
from pairkit._backends.triton.places import lines
from pairkit._pairs.operation import Operation
from pairkit._pairs.searches import Search


class Filters(NamedTuple):
    """Each is a `Matrix` or None."""

    mask: Any
    query_labels: Any
    row_labels: Any
    end: int = 1


def filters_of(operation: Operation, batch: Batch) -> Filters:
    search = cast(Search, operation.reduction)
    return Filters(batch.matrix(search.mask), batch.matrix(search.query_labels), batch.matrix(search.row_labels))


@triton.jit
def admitted(
    among: tl.tensor,
    filters: Filters,
    batch: tl.tuple,
    entry: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
) -> tl.tensor:
    """Narrows a mask of pairs. There are n queries and m rows."""
    if filters.mask is not None:
        among &= tl.load(lines(filters.mask, batch, entry, rows, m))
    if filters.row_labels is not None:
        labels = tl.load(lines(filters.query_labels, batch, entry, queries, n))
        among &= labels != tl.load(lines(filters.row_labels, batch, entry, rows, m))
    return among
