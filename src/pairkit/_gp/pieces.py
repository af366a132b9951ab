"""Takes a function of each row a piece at a time, and again in backward, so that no piece is kept."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes

# Takes (..., rows, d) and other tensors, and gives (..., rows).
ByRow = Callable[..., Tensor]


def in_pieces(function: ByRow, rows: Tensor, others: Sequence[Tensor], step: int) -> Tensor:
    # A graph would unroll the loop.
    if modes.is_observed() or rows.shape[-2] <= step:
        return function(rows, *others)
    if modes.is_eager(rows, *others):
        return _Recomputed.apply(function, step, rows, *others)
    return torch.cat([function(piece, *others) for piece in rows.split(step, -2)], -1)


class _Recomputed(torch.autograd.Function):
    """Torch's checkpoint would import the compiler, and keep a graph for each piece."""

    @staticmethod
    def forward(ctx: Any, function: ByRow, step: int, rows: Tensor, *others: Tensor) -> Tensor:
        ctx.settings = function, step, _backends.forced()
        ctx.save_for_backward(rows, *others)
        # Small results between large temporaries would fragment the heap.
        first = function(rows[..., :step, :], *others)
        result = first.new_empty(*first.shape[:-1], rows.shape[-2])
        for begin in range(0, rows.shape[-2], step):
            result[..., begin : begin + step] = (
                function(rows[..., begin : begin + step, :], *others) if begin else first
            )
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (function, step, backend), needs = ctx.settings, ctx.needs_input_grad[2:]
        rows, *others = ctx.saved_tensors
        is_recorded = torch.is_grad_enabled()
        of_rows: list[Tensor] = []
        totals: list[Tensor] = []
        with _backends.backend(backend) if backend else contextlib.nullcontext():
            for begin in range(0, rows.shape[-2], step):
                with torch.enable_grad():
                    # Views, as one of these tensors may depend on another.
                    inputs = [rows[..., begin : begin + step, :], *[tensor.view_as(tensor) for tensor in others]]
                    piece = function(*inputs)
                wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
                pull = upstream.narrow(-1, begin, piece.shape[-1])
                found = list(torch.autograd.grad(piece, wanted, pull, create_graph=is_recorded, materialize_grads=True))
                of_rows += [found.pop(0)] if needs[0] else []
                totals = [total + part for total, part in zip(totals, found, strict=True)] if begin else found
        gradients = iter([torch.cat(of_rows, -2), *totals] if needs[0] else totals)
        return None, None, *[next(gradients) if need else None for need in needs]
