"""Forward for the reductions that store each pair of a tile. Only this kernel runs the expansion."""

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.code import Jit
from pairkit._backends.triton.expansion import digits_of, expanded_measures
from pairkit._backends.triton.launch import Batch, Inputs
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.places import Sizes, claim, share_of_rows, wide
from pairkit._backends.triton.spec import ROUND, Spec, direct, expanded, suits_expansion
from pairkit._backends.triton.tiles import open_panel, tile_measures, with_profile
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Operation

# A triangle is stored as far as any tile that reads it back can reach.
_ROUND = tl.constexpr(ROUND)


@triton.jit(do_not_specialize=SIZES)
def store_kernel(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    begin: tl.tensor,
    splits: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    stride: tl.tensor,
    TRIANGLE: tl.constexpr,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    sizes = Sizes(n, m, d, begin)
    _slot, entry, split, own = claim(first, sizes, splits, S)
    first_row, last_row = share_of_rows(begin, m, split, splits, S)
    left = tl.min(own)
    if TRIANGLE:
        last_row = tl.minimum(last_row, tl.cdiv(left + S.columns, _ROUND) * _ROUND)
    panel = open_panel(inputs, sizes, entry, own[None, :], S)
    for top in range(first_row, last_row, S.rows):
        rows = top + tl.arange(0, S.rows)[:, None]
        columns = panel.columns
        if S.expands:
            measured = (expanded_measures(inputs, sizes, entry, top, left, S),)
            # Adds 0. Addresses that looked constant would be kept across the product, and spill.
            columns += tl.minimum(top, 0) * S.columns
        else:
            measured = tile_measures(inputs, sizes, panel, rows, S)
        inside = (rows < m) & (columns < stride)
        STORE(
            result,
            with_profile(measured, panel, S),
            entry,
            rows - begin,
            columns,
            inside,
            wide(height),
            wide(stride),
            TRIANGLE,
        )


@triton.jit
def store_matrix(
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
    store(result + (entry * n + i) * m + j, values, inside)


def storing_spec(operation: Operation, may_expand: bool = True) -> Spec:
    if may_expand and suits_expansion(operation):
        return expanded(operation)
    return direct(operation, "distance" if operation.profile is None else "kernel")


def store_tiles(operation: Operation, result: Tensor, store: Jit, may_expand: bool = True) -> None:
    """`store(result, values, entry, i, j, inside, n, m, TRIANGLE)` writes a tile of one entry of the batch.

    With TRIANGLE, x1 is paired with itself, and tiles that lie far below the diagonal are left out.
    """
    spec = storing_spec(operation, may_expand)
    walk = Walk(operation, spec, Batch(result.shape[:-2]), False, digits=digits_of(operation) if spec.expands else None)
    walk.run(store_kernel, result, walk.m, walk.n, operation.x2 is None, store)
