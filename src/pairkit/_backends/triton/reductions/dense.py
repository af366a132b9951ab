"""Stores all pairs as a matrix."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton import paired
from pairkit._backends.triton.gradient import Pulls, Visit, fill_gradients
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.places import locate, wide
from pairkit._backends.triton.spec import is_held, suits_products
from pairkit._backends.triton.storing import store_tiles
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.pairsets import Rowwise

# With no more rows than this on one side, a tile would be mostly empty.
_FEW_ROWS = 4
# From this width on, reading a distance in backward is faster than computing it again.
_REUSE_WIDTH = 12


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


def forward(operation: Operation, result: Tensor, may_expand: bool = True) -> None:
    """Without the expansion, equal rows get equal bits."""
    if operation.profile is None and min(result.shape[-2:]) <= _FEW_ROWS and not is_held(operation):
        paired.forward(_pair_by_pair(operation), result[..., None, None])
    else:
        store_tiles(operation, result, _store, may_expand)


def _pair_by_pair(operation: Operation) -> Operation:
    x1, x2, weights = operation.x1.data, operation.second.data, operation.measure.weights
    views = {"x1": x1[..., None, None, :], "x2": x2[..., None, :, None, :]}
    views |= {} if weights is None else {"weights": weights[..., None, None, :, :]}
    return replace(operation.holding(views), pairs=Rowwise())


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    line = locate(given.upstream, batch, visit.entry) + wide(visit.i) * given.upstream.row
    return tl.load(line + wide(visit.j) * given.upstream.column, visit.live, 0.0).to(S.dtype)


def reads_result(operation: Operation) -> bool:
    is_measure = operation.profile is None and operation.dtype is torch.float32
    return is_measure and operation.x1.width >= _REUSE_WIDTH and suits_products(operation)


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    measured = result if reads_result(operation) else None
    fill_gradients(operation, Pulls(_pull, _Given(upstream), measured=measured), gradients)
