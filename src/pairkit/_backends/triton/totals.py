"""Compensated sums in memory, which many tiles add to, and their sum over the splits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.launch import blocks, launch
from pairkit._backends.triton.numerics import compensated, rounding_error, store
from pairkit._backends.triton.places import program, wide
from pairkit._backends.triton.spec import Spec


def new_totals(like: Tensor, spec: Spec, *shape: int) -> Tensor:
    """(..., splits, width, n) sums of the computing type, each beside its rounding error."""
    return like.new_zeros(*shape, 2, dtype=torch.float64 if spec.dtype == tl.float64 else torch.float32)


@triton.jit
def _with_errors(totals: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The pointers and the mask for some sums and their errors, as a last dimension."""
    return totals + 2 * tl.expand_dims(index, -1) + tl.arange(0, 2), tl.expand_dims(mask, -1)


@triton.jit
def accumulate(totals: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Only one program may add to an element, so the order is fixed. A barrier must part two additions to it."""
    pointers, both = _with_errors(totals, index, mask)
    before, error = tl.split(tl.load(pointers, both, 0.0))
    tl.store(pointers, tl.join(before + value, error + rounding_error(before, value)), both)


@triton.jit(do_not_specialize=["first", "splits", "width", "n"])
def _add_up(
    first: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    n: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(wide(n), POINTS), tl.cdiv(wide(width), WIDTH)
    output = program(first) // (across * down)
    # Threads lie along the first dimension, unless Triton sees another that is contiguous.
    points = program(first) % across * POINTS + tl.arange(0, POINTS)[:, None]
    lines = program(first) // across % down * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (lines < width) & (points < n)
    total = tl.full([POINTS, WIDTH, SPLITS], 0, totals.dtype.element_ty)
    carry = total
    for begin in range(0, splits, SPLITS):
        split = begin + tl.arange(0, SPLITS)[None, None, :]
        index = ((output * splits + split) * width + lines[:, :, None]) * n + points[:, :, None]
        pointers, both = _with_errors(totals, index, inside[:, :, None] & (split < splits))
        value, error = tl.split(tl.load(pointers, both, 0.0))
        total, carry = compensated(total, carry + error, value)
    store(out + (output * n + points) * width + lines, tl.sum(total + carry, 2), inside)


def add_up(totals: Tensor, out: Tensor) -> None:
    """Fills a contiguous tensor that broadcasts to (..., n, width)."""
    *batch, splits, width, n, _ = totals.shape
    fits = out.numel() * splits * 2 == totals.numel()
    sums = out if fits else totals.new_empty(*batch, n, width, dtype=torch.float64)
    shape = (1, 32, 32) if width > splits else (16, 1, 32)
    programs = sums.numel() // (n * width) * blocks(width, shape[1]) * blocks(n, shape[2])
    launch(_add_up, programs, totals, totals, sums, splits, width, n, *shape)
    if not fits:
        out.copy_(sums.sum_to_size(out.shape))


def added_up(totals: Tensor) -> Tensor:
    """(..., n, width), in float64."""
    *batch, _, width, n, _ = totals.shape
    add_up(totals, sums := totals.new_empty(*batch, n, width, dtype=torch.float64))
    return sums
