"""For a task that holds several operations: their tensors, their sum, and their flat form."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pairkit._dispatch import router
from pairkit._engine.flattening import flattened, unflattened
from pairkit._engine.request import Request
from pairkit._pairs.operation import Operation


def tensors_in(operations: Sequence[Operation]) -> list[Tensor]:
    return [tensor for operation in operations for tensor in operation.tensors().values()]


def outline_of(operations: Sequence[Operation]) -> Callable[[Iterator[Tensor]], list[Operation]]:
    """Holds none of their tensors, and makes them again from as many as it takes."""
    outlines = [operation.outline() for operation in operations]
    return lambda tensors: [outline(tensors) for outline in outlines]


def sum_of(operations: Iterable[Operation], backend: str) -> Tensor:
    return functools.reduce(torch.add, (router.run(Request(operation, backend))[0] for operation in operations))


def flattened_all(operations: Sequence[Operation]) -> tuple[str, list[float]]:
    """A line for each: its records, " @ " and the names of its tensors. Exported programs store this."""
    lines, numbers = [], []
    for operation in operations:
        text, settings = flattened(operation)
        lines.append(f"{text} @ {' '.join(list(operation.tensors()))}")
        numbers += settings
    return "\n".join(lines), numbers


def unflattened_all(
    text: str, numbers: Sequence[float], tensors: Iterator[Tensor], dtype: torch.dtype
) -> list[Operation]:
    operations, unread = [], iter(numbers)
    for line in text.split("\n"):
        records, names = line.split(" @ ")
        operations.append(unflattened(records, unread, dict(zip(names.split(), tensors, strict=False)), dtype))
    return operations
