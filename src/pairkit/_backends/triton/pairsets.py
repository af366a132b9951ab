"""Which pairs a kernel visits, as in _pairs/pairsets.py. A pair set is walked either in tiles or pair by pair."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pairkit._backends.triton.measures import measure_code
from pairkit._pairs.operation import Operation, PairSet
from pairkit._pairs.pairsets import All, Listed, Rowwise, Segments, Sets, SetTriangles, Triangle


class Coverage(NamedTuple):
    """The pairs that count, in a walk over tiles."""

    # Whether it is within one set, and takes each unordered pair once.
    unordered: bool
    diagonal: bool
    # A row meets only those of its own set. Without x2, both sides must be cut alike.
    sets: Sets | None = None


def _segments(pairs: Segments) -> Coverage:
    # Only the device knows how long they are.
    sets = Sets.of(pairs.bounds.reshape(-1, 1).expand(-1, 2), 2**40, 2**40)
    return Coverage(unordered=True, diagonal=pairs.diagonal, sets=sets)


TILED: dict[type[PairSet], Callable[[Any], Coverage]] = {
    All: lambda pairs: Coverage(unordered=False, diagonal=True),
    Triangle: lambda pairs: Coverage(unordered=True, diagonal=pairs.diagonal),
    Segments: _segments,
    Sets: lambda pairs: Coverage(unordered=False, diagonal=True, sets=pairs),
    SetTriangles: lambda pairs: Coverage(unordered=True, diagonal=pairs.diagonal, sets=pairs),
}


def coverage(operation: Operation) -> Coverage:
    return TILED[type(operation.pairs)](operation.pairs)


class Entries(NamedTuple):
    """Views with one pair for each entry of their batch."""

    x1: Tensor
    x2: Tensor
    weights: Tensor | None
    # The row of x2 that each entry takes. With them, the result's last two dimensions are in the batch too.
    indices: Tensor | None = None

    def like_result(self, tensor: Tensor) -> Tensor:
        return tensor if self.indices is None else tensor[..., None, None]


class Pairing(NamedTuple):
    """A pair set that is walked pair by pair. Both functions take the record first."""

    # Then x1, x2 and the weights.
    entries: Callable[[Any, Tensor, Tensor, Tensor | None], Entries]
    # What is added to each difference.
    shift: Callable[[Any], float]


def _listed(pairs: Listed, x1: Tensor, x2: Tensor, weights: Tensor | None) -> Entries:
    weights = None if weights is None else weights[..., None, None, :, :]
    return Entries(x1[..., None, None, :], x2[..., None, None, :, :], weights, pairs.indices[..., None, None])


PAIRED: dict[type[PairSet], Pairing] = {
    Listed: Pairing(_listed, lambda pairs: 0.0),
    Rowwise: Pairing(lambda pairs, x1, x2, weights: Entries(x1, x2, weights), lambda pairs: float(pairs.shift)),
}


def entries_of(operation: Operation) -> Entries:
    pairs = operation.pairs
    return PAIRED[type(pairs)].entries(pairs, operation.x1.data, operation.second.data, operation.measure.weights)


def shift_of(operation: Operation) -> float:
    return PAIRED[type(operation.pairs)].shift(operation.pairs)


def has_pair_set(operation: Operation) -> bool:
    """Whether its walk takes the operation's points, measure and profile."""
    kind = type(operation.pairs)
    if kind in TILED:
        return measure_code(operation).tiled and (operation.x2 is None or not coverage(operation).unordered)
    if kind in PAIRED:
        return operation.profile is None and (operation.measure.is_stationary or not shift_of(operation))
    return False
