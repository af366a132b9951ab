"""The description of one pairwise computation, which every back end reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch


class Job(NamedTuple):
    """sink(profile(measure(x1_i, x2_j))), less its tensors. The native module reads these fields in order."""

    sink: str
    measure: str
    p: float  # of the "minkowski" measure
    terms: tuple[int, ...]  # the profile; empty for a plain distance
    option: float  # what it means is up to the sink
    dtype: torch.dtype  # of the result


# Six tensors, of which all but the first may be None. Each is a matrix after its batch dimensions, which
# broadcast. A derivative's inputs are the operands followed by its cotangents.
#   x1 (n, d) and x2 (m, d): floating-point, d >= 1; x2 is None for "with itself". A kernel computes in
#       float64 if either is float64, and in float32 otherwise.
#   weights (1, d): multiplies each feature's term.
#   params (terms, 3): each term's scale, rate and shape.
#   left and right: see the sink.
Operands: TypeAlias = Sequence[Any]
OPERAND_COUNT = 6
RIGHT = 5


def second_points(operands: Operands) -> torch.Tensor:
    return operands[0] if operands[1] is None else operands[1]
