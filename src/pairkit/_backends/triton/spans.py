"""Sums over wide points, in two steps for each span of partners: their measures are stored, and then walked.

The expansion needs most of a program's registers, and spreads each column over several warps. A sum suits neither.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pairkit._backends.triton.expansion import digits_of
from pairkit._backends.triton.launch import Batch, blocks
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.spec import ROUND, STORED, Spec, direct, is_affordable, specify, suits_expansion
from pairkit._backends.triton.storing import store_kernel, store_matrix, storing_spec
from pairkit._backends.triton.walk import Walk
from pairkit._pairs.operation import Operation


class Spans:
    """Shared by the walks of one operation."""

    def __init__(self, operation: Operation) -> None:
        self._operation = replace(operation, profile=None)

    @cached_property
    def _digits(self) -> Any:
        return digits_of(self._operation)

    def new_block(self, walk: Walk) -> Tensor:
        """(..., partners of a span, own points), both rounded up."""
        stride, entries = blocks(walk.n, ROUND) * ROUND, walk.batch.outputs * walk.batch.summed
        height = ROUND * min(blocks(STORED, entries * stride * ROUND), blocks(walk.m, ROUND))
        return walk.inputs.own.base.new_empty(*walk.batch.shape, height, stride, dtype=torch.float32)

    def each(self, walk: Walk, block: Tensor, upper: bool = False) -> Iterator[Walk]:
        """The walk over each span, whose measures are put in the block unless the walk has them.

        With `upper`, only the tiles that reach the diagonal or lie above it are measured.
        """
        height, stride = block.shape[-2:]
        ranges = [(begin, min(begin + height, walk.m)) for begin in range(0, walk.m, height)]
        if walk.inputs.measured is not None:
            yield from (walk.over(begin, end, walk.inputs.measured.base[..., begin:, :]) for begin, end in ranges)
            return
        # Far in the tails, the weights of a logarithm are right only if backward repeats forward's to the last bit.
        spec = storing_spec(self._operation, may_expand=self._operation.reduction.form != "log")
        digits = self._digits if spec.expands else None
        measuring = Walk(self._operation, spec, Batch(walk.batch.shape), walk.owns_x1, digits=digits)
        for begin, end in ranges:
            measuring.over(begin, end).run(store_kernel, block, height, stride, upper, store_matrix)
            yield walk.over(begin, end, block)


def allows_spans(operation: Operation) -> bool:
    """Whether most pairs count, and the lowest block is not too large."""
    longest = blocks(max(operation.x1.count, operation.second.count), ROUND) * ROUND
    lowest = math.prod(operation.batch()) * longest * ROUND
    return coverage(operation).sets is None and is_affordable(lowest, operation)


def _is_spanned(operation: Operation) -> bool:
    return suits_expansion(operation) and allows_spans(operation)


def summing_spec(operation: Operation, tile: str) -> Spec:
    """For `forward_walks`."""
    return (specify if _is_spanned(operation) else direct)(operation, tile).but(fuses=True)


def forward_walks(operation: Operation, walk: Walk) -> Iterator[Walk]:
    """The walk itself, or its spans. A kernel must add to what it wrote for the earlier ones."""
    if not _is_spanned(operation):
        return iter([walk])
    spans = Spans(operation)
    return spans.each(walk, spans.new_block(walk), coverage(operation).unordered)
