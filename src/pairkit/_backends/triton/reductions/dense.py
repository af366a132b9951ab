"""Stores all pairs as a matrix."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, fill_gradients
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.storing import store_tiles
from pairkit._backends.triton.tiles import locate
from pairkit._pairs.operation import Gradients, Operation


class _Given(NamedTuple):
    upstream: Any


@triton.jit
def _store(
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
    result += entry * n * m
    store(result + i * m + j, values, inside & (i <= j) if TRIANGLE else inside)
    if TRIANGLE:
        store(result + j * m + i, values, inside & (i < j))


def forward(operation: Operation, result: Tensor) -> None:
    store_tiles(operation, result, _store)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    upstream = locate(given.upstream, batch, visit.entry)
    return tl.load(upstream + visit.i * given.upstream.row + visit.j * given.upstream.column, visit.live, 0.0).to(
        S.dtype
    )


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    fill_gradients(operation, Pulls(_pull, _Given(upstream)), gradients)
