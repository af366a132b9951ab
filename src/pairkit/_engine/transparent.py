"""A job as ordinary differentiable tensor code, for the modes that silently get custom rules wrong.

Forward-mode derivatives come this way.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._backends.tensor import row_ranges
from pairkit._engine.execute import Request
from pairkit._formulas.derivatives import Function, differentiate
from pairkit._formulas.job import Job, Operands
from pairkit._formulas.sinks import SINKS, result_shape

# Differences in one chunk: a bound on memory, unless autograd is keeping them all.
_CHUNK = 2**21


def evaluate(request: Request, inputs: Operands) -> tuple[Tensor, ...]:
    return differentiate(lambda operands: _result(request.job, operands), request.masks, inputs, _pull_back)


def _result(job: Job, operands: Operands) -> Tensor:
    sink, shape = SINKS[job.sink], result_shape(job, operands)
    ranges = [(0, sink.rows(operands[0].shape[-2]))]
    # A compiler fuses the differences away, and would unroll the loop.
    if not _modes.is_observed():
        ranges = row_ranges(job, operands, _CHUNK // max(math.prod(shape[:-2]), 1)) or ranges
    parts = [sink.formula(job, operands, begin, end) for begin, end in ranges]
    result = torch.stack(parts).sum(0) if sink.axis is None else torch.cat(parts, sink.axis)
    if job.sink == "dense" and operands[1] is None:
        result = result.triu() + result.triu(1).mT
    return result.to(job.dtype)


def _pull_back(function: Function, primals: Sequence[Tensor], cotangents: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return torch.func.vjp(function, *primals)[1](tuple(cotangents))
