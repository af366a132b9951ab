"""Forward for the reductions that store each pair of a tile."""

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.code import Jit
from pairkit._backends.triton.launch import Batch, Inputs, blocks, launch, specify, tile_inputs
from pairkit._backends.triton.measures import measure_code
from pairkit._backends.triton.tiles import Sizes, tile_values, wide
from pairkit._pairs.operation import Operation


@triton.jit(do_not_specialize=["first", "n", "d"])
def _store_tiles(
    first: tl.tensor,
    inputs: Inputs,
    result: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    TRIANGLE: tl.constexpr,
    STORE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    program = wide(first) + tl.program_id(0)
    down, across = tl.cdiv(wide(n), S.rows), tl.cdiv(wide(m), S.columns)
    entry, top, left = program // (down * across), program // across % down * S.rows, program % across * S.columns
    if TRIANGLE:  # noqa: SIM102
        if top >= left + S.columns:
            return
    rows, columns = top + tl.arange(0, S.rows)[:, None], left + tl.arange(0, S.columns)[None, :]
    values = tile_values(inputs, Sizes(m, n, d), entry, rows, columns, S)
    inside = (rows < n) & (columns < m)
    STORE(result, values, entry, rows, columns, inside, n, m, TRIANGLE)


def store_tiles(operation: Operation, result: Tensor, store: Jit) -> None:
    """`store(result, values, entry, i, j, inside, n, m, TRIANGLE)` writes a tile of one entry of the batch.

    With TRIANGLE, x1 is paired with itself, and tiles that lie wholly below the diagonal are left out.
    """
    costly = operation.profile is not None or measure_code(operation).costly
    spec, batch = specify(operation, "kernel" if costly else "distance", may_expand=True), Batch(result.shape[:-2])
    own, partners = operation.second.data, operation.x1.data
    (n, d), m = partners.shape[-2:], own.shape[-2]
    programs = batch.outputs * blocks(n, spec.rows) * blocks(m, spec.columns)
    inputs = tile_inputs(operation, spec, batch, own, partners)
    launch(_store_tiles, programs, spec, inputs, result, n, m, d, operation.x2 is None, store)
