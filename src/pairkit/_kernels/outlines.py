"""A kernel's passes as one flat list of tensors, for a matrix that has its own backward."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from pairkit._pairs.operation import Operation


def tensors_in(passes: Iterable[Operation]) -> list[Tensor]:
    return [tensor for part in passes for tensor in part.tensors().values()]


def outline_of(passes: Iterable[Operation]) -> Callable[[Iterator[Tensor]], list[Operation]]:
    """Holds none of their tensors, and makes the passes again from the next so many."""
    outlines = [part.outline() for part in passes]
    return lambda tensors: [outline(tensors) for outline in outlines]
