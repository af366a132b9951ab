"""Takes functions of each row a piece at a time, and again in backward, so that no piece is kept."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes
from pairkit._engine.request import in_their_places

# Takes (..., rows, d) and other tensors, and gives some results of (..., rows).
ByRow = Callable[..., Sequence[Tensor]]


def in_pieces(function: ByRow, rows: Tensor, others: Sequence[Tensor], step: int) -> Sequence[Tensor]:
    # A graph would unroll the loop.
    if modes.is_observed() or rows.shape[-2] <= step:
        return function(rows, *others)
    if modes.is_eager(rows, *others):
        return _Recomputed.apply(function, step, rows, *others)
    pieces = [function(piece, *others) for piece in rows.split(step, -2)]
    return [torch.cat(parts, -1) for parts in zip(*pieces, strict=True)]


def as_more_rows(function: ByRow, rows: Tensor, rank: int) -> Sequence[Tensor]:
    """Gives the function `rank` batch dimensions at most, so that a piece can end within the others."""
    count = rows.ndim - 2 - rank
    if count <= 0:
        return function(rows)
    leading, m = rows.shape[:count], rows.shape[-2]
    results = function(rows.flatten(0, count - 1).movedim(0, -3).flatten(-3, -2))
    results = [result.reshape(*result.shape[:-1], math.prod(leading), m).movedim(-2, 0) for result in results]
    return [result.reshape(*leading, *result.shape[1:]) for result in results]


class _Recomputed(torch.autograd.Function):
    """Torch's checkpoint would import the compiler, and keep a graph for each piece."""

    @staticmethod
    def forward(ctx: Any, function: ByRow, step: int, rows: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        ctx.settings = function, step, _backends.forced()
        ctx.save_for_backward(rows, *others)
        # A result that is not used may be the dearer one to differentiate.
        ctx.set_materialize_grads(False)
        results: list[Tensor] = []
        for begin in range(0, rows.shape[-2], step):
            parts = function(rows[..., begin : begin + step, :], *others)
            # Small results between large temporaries would fragment the heap.
            results = results or [part.new_empty(*part.shape[:-1], rows.shape[-2]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[..., begin : begin + step] = part
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        (function, step, backend), needs = ctx.settings, ctx.needs_input_grad[2:]
        rows, *others = ctx.saved_tensors
        of_rows: list[Tensor] = []
        totals: list[Tensor | None] = [None] * len(others)
        with _backends.backend(backend) if backend else contextlib.nullcontext():
            for begin in range(0, rows.shape[-2], step):
                with torch.enable_grad():
                    # Views, as one of these tensors may depend on another.
                    inputs = [rows[..., begin : begin + step, :], *[tensor.view_as(tensor) for tensor in others]]
                    parts = function(*inputs)
                of_piece, *found = _gradients(parts, upstreams, begin, inputs, needs)
                of_rows += [] if of_piece is None else [of_piece]
                totals = [new if old is None else old + new for old, new in zip(totals, found, strict=True)]
        return None, None, torch.cat(of_rows, -2) if of_rows else None, *totals


def _gradients(
    parts: Sequence[Tensor], upstreams: Sequence[Tensor | None], begin: int, inputs: list[Tensor], needs: Sequence[bool]
) -> list[Any]:
    """Of one piece. None for an input that no result in use depends on."""
    used = [(part, up) for part, up in zip(parts, upstreams, strict=True) if up is not None and part.requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, pulls = [part for part, _ in used], [up.narrow(-1, begin, part.shape[-1]) for part, up in used]
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    found = torch.autograd.grad(outputs, wanted, pulls, create_graph=torch.is_grad_enabled(), allow_unused=True)
    return in_their_places(found, needs)
