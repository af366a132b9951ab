"""An operation as ordinary differentiable tensor code, for the modes that silently get custom rules wrong.

Forward-mode derivatives come this way.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit._backends import reference
from pairkit._dispatch import modes
from pairkit._dispatch.sizes import for_device
from pairkit._pairs.derivatives import Function, Masks, differentiate
from pairkit._pairs.operation import Operation
from pairkit._pairs.sums import summed

# Differences in one chunk: a bound on memory, unless autograd is keeping them all.
_CHUNK = 2**21


def evaluate(operation: Operation, masks: Masks, cotangents: Sequence[Tensor]) -> tuple[Tensor, ...]:
    reference.check_support(operation)
    named = operation.tensors()

    def formula(tensors: Sequence[Tensor]) -> Tensor:
        return _result(operation.holding(dict(zip(named, tensors, strict=True))))

    return differentiate(formula, masks, [*named.values(), *cotangents], _pull_back)


def _result(operation: Operation) -> Tensor:
    reduction = operation.reduction
    ranges = [(0, reduction.rows(operation.x1.count))]
    # A compiler fuses the differences away, and would unroll the loop.
    if not modes.is_observed():
        # Tangents double the temporaries.
        chunk = for_device(operation.x1.data, _CHUNK, reference.device_chunk(operation, 0) // 2)
        ranges = reference.row_ranges(operation, chunk // max(math.prod(operation.batch()), 1)) or ranges
    parts = [reduction.formula(operation, begin, end) for begin, end in ranges]
    result = summed(torch.stack(parts), 0) if reduction.axis is None else torch.cat(parts, reduction.axis)
    if reduction.is_mirrored(operation):
        result = result.triu() + result.triu(1).mT
    return result.to(operation.dtype)


def _pull_back(function: Function, primals: Sequence[Tensor], cotangents: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return torch.func.vjp(function, *primals)[1](tuple(cotangents))
