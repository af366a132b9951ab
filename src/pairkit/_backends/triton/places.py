"""Where a program works: its entry of the batch, its share of the tiles, and the addresses of rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.launch import Matrix


class Sizes(NamedTuple):
    own: Any
    partners: Any  # or where those of this launch end
    d: Any
    begin: Any


class Reach(NamedTuple):
    """The rows that some columns meet."""

    # Where they begin and end, for all the columns together.
    top: Any
    bottom: Any
    # The same for each column, or () if each meets them all.
    runs: Any


@triton.jit
def wide(number: tl.tensor) -> tl.tensor:
    """Triton passes a small integer as int32, and 1 as a constant. Every offset is int64."""
    return tl.full([], 0, tl.int64) + number


@triton.jit
def program(first: tl.tensor) -> tl.tensor:
    return wide(first) + tl.program_id(0)


@triton.jit
def locate(matrix: Matrix, batch: tl.tuple, entry: tl.tensor) -> tl.tensor:
    """The matrix of one entry of the batch, or of a block of entries."""
    pointer = matrix.base + 0 * entry
    for dim in tl.static_range(len(batch)):
        pointer += entry % batch[dim] * matrix.batch[dim]
        entry //= batch[dim]
    return pointer


@triton.jit
def lines(matrix: Matrix, batch: tl.tuple, entry: tl.tensor, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Some rows of a matrix. Those past its end repeat the last, so they can be read without a mask."""
    return locate(matrix, batch, entry) + wide(tl.minimum(indices, count - 1)) * matrix.row


@triton.jit
def claim(first: tl.tensor, sizes: Sizes, splits: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For a program that visits partners: (slot, output, split, own points).

    It takes the split-th share of the tiles, for one output of the batch. Its scratch is the slot-th, in the order
    (outputs, splits).
    """
    panels = tl.cdiv(wide(sizes.own), S.columns)
    slot = program(first) // panels
    left = (program(first) - slot * panels).to(S.index) * S.columns
    return slot, slot // splits, slot % splits, left + tl.arange(0, S.columns)


@triton.jit
def share(steps: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """Where one of some even, consecutive shares begins and ends."""
    return wide(steps) * split // splits, wide(steps) * (split + 1) // splits


@triton.jit
def share_of_rows(begin: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The same for a range of rows, in whole tiles."""
    first, last = share(tl.cdiv(end - begin, S.rows), split, splits)
    return (begin + first * S.rows).to(S.index), (begin + last * S.rows).to(S.index)


@triton.jit
def reach_of(ranges: "tl.tensor | None", columns: tl.tensor, sizes: Sizes, S: tl.constexpr) -> Reach:
    """From `Walk.ranges`."""
    if ranges is None:
        return Reach(sizes.begin, sizes.partners, ())
    else:
        line = ranges + 2 * wide(tl.minimum(columns, sizes.own - 1))
        start, stop = tl.load(line).to(S.index), tl.load(line + 1).to(S.index)
        # A column with no partners must not stretch the walk.
        bottom = tl.max(tl.where(start < stop, stop, 0))
        return Reach(tl.min(tl.where(start < stop, start, bottom)), bottom, (start, stop))


@triton.jit
def meets(reach: Reach, rows: tl.tensor) -> tl.tensor:
    """Which of these rows are partners of each column, in a shape that broadcasts."""
    if len(reach.runs) == 0:
        return rows < reach.bottom
    else:
        return (rows >= reach.runs[0]) & (rows < reach.runs[1])
