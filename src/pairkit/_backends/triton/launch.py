"""The host's side of a kernel: how tensors are described, how work is split, and the launch.

Nothing here reads a tensor's values, so no call waits for the device.

An argument that holds both tuples and other values must end in a constant, such as 1. Otherwise Triton 3.6 loses
the constants inside those tuples.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.spec import Spec, Tile

# Long sums are split until there are this many warps, which fill the largest chips several times. It is the same on
# every chip, so that the order of the sums is too.
WARPS = 2**14
# CUDA's limit is 2³¹ - 1.
LARGEST_GRID = 2**30
# Elements of scratch that splitting a sum may take.
SCRATCH = 2**23
_PLAIN = Tile(0, 0, warps=4)


class Matrix(NamedTuple):
    """A tensor and its strides, as a kernel takes them."""

    base: Any
    batch: Any
    row: Any
    column: Any
    end: int = 1


class Inputs(NamedTuple):
    """What every kernel needs to measure a pair. A program owns some points, and meets their partners."""

    batch: Any  # its sizes, the fastest-varying first
    own: Any
    partners: Any
    weights: Any
    params: Any = None
    parameter: Any = None  # the measure's, as a float64 tensor: inside a tuple, a Python float would arrive as float32
    expansion: Any = None
    measured: Any = None  # the measures, with a row for each partner from `Sizes.begin` on
    end: int = 1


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
        self.sizes = tuple([self.shape[dim] for dim in self._dims])

    def matrix(self, tensor: Tensor | None) -> Matrix | None:
        if tensor is None:
            return None
        strides = tensor.expand(*self.shape, -1, -1).stride()  # which raises if its storage was freed
        return Matrix(tensor, tuple([strides[dim] for dim in self._dims]), *strides[-2:])


def narrowed(tensor: Tensor | None, spec: Spec) -> Any:
    """A float64 tensor in the computing type, so that no loop converts it: most chips are slow at that."""
    return (
        tensor.float() if tensor is not None and tensor.dtype is torch.float64 and spec.dtype == tl.float32 else tensor
    )


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def count_splits(warps: float, steps: int, scratch: int) -> int:
    """Into how many parts to cut the steps of some warps, when each part needs that much scratch in all."""
    return max(min(int(WARPS / warps), steps, SCRATCH // max(scratch, 1)), 1)


def launch(kernel: Any, programs: int, like: Tensor, *arguments: Any, tile: Tile | Spec = _PLAIN) -> None:
    """On the tensor's device and its current stream. The kernel starts with the number of its grid's first program."""
    with torch.cuda.device_of(like):
        for first in range(0, programs, LARGEST_GRID):
            kernel[(min(programs - first, LARGEST_GRID),)](
                first,
                *arguments,
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=tile.registers,
                enable_fp_fusion=isinstance(tile, Spec) and tile.fuses,
                enable_reflect_ftz=False,
            )


def launch_for(spec: Spec, kernel: Any, programs: int, inputs: Inputs, *arguments: Any) -> None:
    """A kernel that takes `inputs` first and the spec last."""
    launch(kernel, programs, inputs.own.base, inputs, *arguments, spec, tile=spec)
