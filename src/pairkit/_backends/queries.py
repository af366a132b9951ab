"""What the back ends' searches share."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL


def of_queries(operation: Operation, take: Callable[[Tensor], Tensor]) -> Operation:
    """The same search for other queries: `take` is applied to each tensor that has one row for each query."""
    named = operation.tensors()
    return operation.holding(
        {name: take(named[name]) for name in ("x1", *operation.reduction.by_query) if name in named}
    )


def as_one_set(operation: Operation, found: Tensor) -> tuple[Operation, Tensor]:
    """Joins batches of queries that search the same points, and the contiguous tensor for what they find."""
    if found.ndim == 2 or operation.x2 is None or operation.pairs != ALL:
        return operation, found
    tensors = operation.tensors()
    by_query = {name: tensors.pop(name) for name in ("x1", *operation.reduction.by_query) if name in tensors}
    if any(tensor.shape[:-2].numel() != 1 for tensor in tensors.values()):
        return operation, found
    shared = {name: tensor.flatten(0, -2) for name, tensor in tensors.items()}
    joined = {name: tensor.expand(*found.shape[:-1], -1).flatten(0, -2) for name, tensor in by_query.items()}
    flat = operation.holding(shared | joined)
    return replace(flat, x2=Points(shared["x2"], operation.x2.store)), found.flatten(0, -2)
