"""Stores a triangle as one line: condensed, or packed with its diagonal."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, fill_gradients
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.places import locate, wide
from pairkit._backends.triton.storing import store_tiles
from pairkit._pairs.operation import Gradients, Operation


class _Given(NamedTuple):
    upstream: Any


def has_diagonal(operation: Operation) -> bool:
    return coverage(operation).diagonal


def lacks_diagonal(operation: Operation) -> bool:
    return not has_diagonal(operation)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`INDEX(i, j, n)` is where the pair i <= j lies."""
    upstream, step = locate(given.upstream, batch, visit.entry), given.upstream.column
    i, j, n = wide(visit.i), wide(visit.j), visit.count_j
    # The two sides of the diagonal are contiguous in different directions, so each has a load of its own.
    above = tl.load(upstream + INDEX(i, j, n) * step, visit.live & (visit.i <= visit.j), 0.0)
    below = tl.load(upstream + INDEX(j, i, n) * step, visit.live & (visit.i > visit.j), 0.0)
    pull = tl.where(visit.i <= visit.j, above, below).to(S.dtype)
    # Both points of a diagonal pair are the own one.
    return tl.where(visit.j == visit.i, 2 * pull, pull)


@triton.jit
def _condensed_index(i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tl.tensor:
    return i * (2 * wide(n) - i - 3) // 2 + j - 1


@triton.jit
def _store_condensed(
    result: tl.tensor,
    values: tl.tensor,
    entry: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    inside: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    TRIANGLE: tl.constexpr,
) -> None:
    result += entry * (wide(n) * (wide(n) - 1) // 2)
    store(result + _condensed_index(i, j, n), values, inside & (i < j))


def condensed_forward(operation: Operation, result: Tensor) -> None:
    store_tiles(operation, result, _store_condensed)


@triton.jit
def _condensed_pull(
    given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr
) -> tl.tensor:
    return _pull(given, batch, visit, _condensed_index, S)


def condensed_backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    fill_gradients(operation, Pulls(_condensed_pull, _Given(upstream)), gradients)


@triton.jit
def _packed_index(i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tl.tensor:
    odd, half = wide(n) % 2, (wide(n) + 1) // 2
    return tl.where(i < half, i * (n + 1 - odd) + j + 1 - odd, (j - half + odd) * (n + 1 - odd) + i - half)


@triton.jit
def _store_packed(
    result: tl.tensor,
    values: tl.tensor,
    entry: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    inside: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    TRIANGLE: tl.constexpr,
) -> None:
    result += entry * (wide(n) * (wide(n) - 1) // 2 + n)
    store(result + _packed_index(i, j, n), values, inside & (i < j + 1))


def packed_forward(operation: Operation, result: Tensor) -> None:
    store_tiles(operation, result, _store_packed)


@triton.jit
def _packed_pull(
    given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr
) -> tl.tensor:
    return _pull(given, batch, visit, _packed_index, S)


def packed_backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    fill_gradients(operation, Pulls(_packed_pull, _Given(upstream)), gradients)
