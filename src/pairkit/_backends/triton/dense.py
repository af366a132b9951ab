"""The sinks that store each pair: dense, condensed and packed."""

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.launch import Batch, Inputs, blocks, by_feature, launch, specify
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.tiles import Sizes, tile_values, triangle_index, wide
from pairkit._formulas.job import Job, Operands, second_points


@triton.jit(do_not_specialize=["first", "n", "d"])
def _store_tiles(
    first: tl.tensor,
    inputs: Inputs,
    result: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    TRIANGLE: tl.constexpr,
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
    if S.sink == "dense":
        result += entry * n * m
        store(result + rows * m + columns, values, inside & (rows <= columns) if TRIANGLE else inside)
        if TRIANGLE:
            store(result + columns * m + rows, values, inside & (rows < columns))
    else:
        diagonal: tl.constexpr = 1 if S.sink == "packed" else 0
        result += entry * (wide(n) * (wide(n) - 1) // 2 + diagonal * n)
        store(result + triangle_index(rows, columns, n, S), values, inside & (rows < columns + diagonal))


def fill(job: Job, operands: Operands, result: Tensor) -> None:
    heavy = job.terms or job.measure == "minkowski"
    spec, batch = specify(job, operands, "kernel" if heavy else "distance", may_expand=True), Batch(result.shape[:-2])
    own, partners = by_feature(second_points(operands), operands[0], spec), operands[0]
    (n, d), m = partners.shape[-2:], own.shape[-2]
    programs = batch.outputs * blocks(n, spec.rows) * blocks(m, spec.columns)
    inputs = batch.inputs(job, operands, own, partners)
    launch(_store_tiles, programs, spec, inputs, result, n, m, d, operands[1] is None)
