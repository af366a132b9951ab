"""The host's side of a kernel: what is compiled in, how tensors are described, and the launch.

Nothing here reads a tensor's values, so no call waits for the device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.measures import MeasureCode, measure_code
from pairkit._backends.triton.terms import TermCode, term_code
from pairkit._pairs.operation import Operation
from pairkit._pairs.terms import Form


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


# None spills registers in float32. In a tile of one warp each thread holds whole columns, so a sum over the
# partners needs no exchange between threads.
TILES = {
    "distance": Tile(8, 128, 1),
    "kernel": Tile(8, 64, 1),
    "gradient": Tile(8, 64, 1),
    "nearest": Tile(32, 32, 4),
    "expanded distance": Tile(64, 64, 8),
    "expanded kernel": Tile(32, 64, 8),
    "expanded nearest": Tile(32, 64, 8),
    # Pairs, by the lanes that share one pair's features.
    "paired": Tile(16, 32, 4),
    "narrow paired": Tile(128, 4, 4),
}
# Features that are summed before their sum joins a compensated total. Each can cost half an eps.
BLOCK = 32
# From this width on, squared distances come from the guarded expansion.
EXPANSION_WIDTH = 64
# Long sums are split until there are this many warps, which fill the largest chips twice. It is the same on
# every chip, so that the order of the sums is too.
WARPS = 4096
# CUDA's limit is 2³¹ - 1.
LARGEST_GRID = 2**30
# Elements of scratch that splitting a sum, or transposing points, may take.
_SCRATCH = 2**21
# The chips whose float64 tensor cores are as fast as their float32 units.
_FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))
_OPTIONS = {
    # Without fusion, the source alone fixes each rounding, so two kernels agree on a pair's value.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    # Left to choose, the assembler spills to stay within 128 registers.
    "maxnreg": 255,
}


class Spec(NamedTuple):
    """What a kernel is compiled for. Sizes, and the parameters of the measure and the terms, stay run-time values."""

    measure: MeasureCode
    terms: tuple[TermCode, ...]
    form: Form
    dtype: Any  # that is computed in
    weighted: bool
    block: int  # features in a block of the sum, or 0 if one block holds them all
    constant: float  # the measure's
    rows: int
    columns: int
    warps: int
    lanes: int = 1  # that share one pair's features
    expands: bool = False
    shifted: bool = False  # whether a number is added to each difference


def points_dtype(operation: Operation) -> torch.dtype:
    """The wider of the points' types, and at least float32."""
    return torch.float64 if torch.float64 in (operation.x1.data.dtype, operation.second.data.dtype) else torch.float32


def computing_dtype(operation: Operation) -> torch.dtype:
    return torch.float64 if measure_code(operation).needs_float64(operation.measure) else points_dtype(operation)


def specify(operation: Operation, tile: str, may_expand: bool = False) -> Spec:
    code, dtype = measure_code(operation), computing_dtype(operation)
    terms = () if operation.profile is None else operation.profile.terms
    term_codes: list[Any] = [term_code(term, torch.finfo(dtype).eps) for term in terms]
    expands = may_expand and code.expands and dtype is torch.float32 and _suits_expansion(operation)
    return Spec(
        code,
        tuple(term_codes),
        operation.reduction.form,
        tl.float64 if dtype is torch.float64 else tl.float32,
        operation.measure.weights is not None,
        BLOCK if operation.x1.width > BLOCK else 0,
        getattr(operation.measure, code.constant) if code.constant else 0.0,
        *TILES["expanded " * expands + tile],
        expands=expands,
    )


def measure_parameter(operation: Operation) -> float | None:
    field = measure_code(operation).parameter
    return float(getattr(operation.measure, field)) if field else None


def _suits_expansion(operation: Operation) -> bool:
    points = operation.x1.data
    loaded = (points, operation.second.data, operation.measure.weights)
    return (
        points.shape[-1] >= EXPANSION_WIDTH
        # Triton cannot compile a float64 product of values that were loaded as a half type.
        and all(tensor is None or tensor.itemsize >= 4 for tensor in loaded)
        and (points.is_cpu or torch.cuda.get_device_capability(points.device) in _FAST_FLOAT64)
    )


class Matrix(NamedTuple):
    """A tensor and its strides, as a kernel takes them."""

    base: Any
    batch: Any
    row: Any
    column: Any


class Inputs(NamedTuple):
    """What every kernel needs to measure a pair. A program owns some points, and meets their partners."""

    batch: Any  # its sizes, the fastest-varying first
    own: Any
    partners: Any
    weights: Any
    params: Any
    parameter: Any  # the measure's, as a float64 tensor: inside a tuple, a Python float would arrive as float32


class Batch:
    """Numbers the entries of a batch so that those which add to the same output are consecutive."""

    def __init__(self, shape: Sequence[int], kept: Sequence[int] | None = None) -> None:
        self.shape = tuple(shape)
        # The outputs' batch shape, with 1 where entries add up.
        self.kept = self.shape if kept is None else (1,) * (len(shape) - len(kept)) + tuple(kept)
        self.outputs = math.prod(self.kept)
        self.summed = math.prod(shape) // self.outputs
        dims = [dim for dim in reversed(range(len(shape))) if shape[dim] != 1]
        self._dims = sorted(dims, key=lambda dim: self.kept[dim] != 1)

    def matrix(self, tensor: Tensor | None) -> Matrix | None:
        if tensor is None:
            return None
        strides = tensor.expand(*self.shape, -1, -1).stride()
        return Matrix(tensor, tuple([strides[dim] for dim in self._dims]), *strides[-2:])

    def inputs(
        self,
        own: Tensor,
        partners: Tensor,
        weights: Tensor | None,
        params: Tensor | None = None,
        parameter: Tensor | None = None,
    ) -> Inputs:
        sizes = tuple([self.shape[dim] for dim in self._dims])
        return Inputs(
            sizes, self.matrix(own), self.matrix(partners), self.matrix(weights), self.matrix(params), parameter
        )


def tile_inputs(operation: Operation, spec: Spec, batch: Batch, own: Tensor, partners: Tensor) -> Inputs:
    number = measure_parameter(operation)
    parameter = None if number is None else own.new_full((1,), number, dtype=torch.float64)
    params = None if operation.profile is None else operation.profile.params
    return batch.inputs(_by_feature(own, partners, spec), partners, operation.measure.weights, params, parameter)


def _by_feature(own: Tensor, partners: Tensor, spec: Spec) -> Tensor:
    """Adjacent threads read one feature of adjacent own points, so those that are read often lie that way."""
    worth_it = not spec.expands and partners.shape[-2] >= 256 and own.numel() <= _SCRATCH
    return own.mT.contiguous().mT if worth_it else own


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def count_splits(warps: float, steps: int, scratch: int) -> int:
    """Into how many parts to cut the steps of some warps, when each part needs that much scratch in all."""
    return max(min(int(WARPS / warps), steps, _SCRATCH // max(scratch, 1)), 1)


def new_totals(like: Tensor, spec: Spec, *shape: int) -> Tensor:
    """(..., splits, a, b) sums for `numerics.accumulate`. In float64, each has its rounding error beside it."""
    return like.new_zeros(*shape, 1 + (spec.dtype == tl.float64), dtype=torch.float64)


def add_up(totals: Tensor) -> Tensor:
    """(..., a, b)"""
    return totals[..., 0, :, :, 0] if totals.shape[-4] == totals.shape[-1] == 1 else totals.sum((-4, -1))


def launch(kernel: Any, programs: int, spec: Spec, inputs: Inputs, *arguments: Any) -> None:
    """On the points' device and its current stream."""
    with torch.cuda.device_of(inputs.own.base):
        for first in range(0, programs, LARGEST_GRID):
            grid = (min(programs - first, LARGEST_GRID),)
            kernel[grid](first, inputs, *arguments, spec, num_warps=spec.warps, **_OPTIONS)
