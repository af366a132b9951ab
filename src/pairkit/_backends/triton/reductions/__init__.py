"""What is done with the pairs' values, as in _pairs/reductions.py. Each reduction is a file and a line in `KERNELS`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pairkit._backends.triton import paired
from pairkit._backends.triton.reductions import contrast, dense, farthest, logsumexp, matmul, nearest, triangles
from pairkit._pairs.operation import Gradients, Operation, PairSet, Reduction
from pairkit._pairs.pairsets import All, Listed, Rowwise, Segments, Sets, SetTriangles, Triangle
from pairkit._pairs.reductions import Condensed, Contrast, Contrasts, Dense, LogSumExp, Matmul, Packed
from pairkit._pairs.searches import Farthest, Nearest


class Kernels(NamedTuple):
    """`forward`, `backward` and `reads_result` are as in `Backend`."""

    forward: Callable[[Operation, Tensor], None]
    backward: Callable[[Operation, Tensor | None, Tensor, Gradients], None] | None
    # What else it asks of an operation whose records are all known.
    condition: Callable[[Operation], bool] | None = None
    reads_result: Callable[[Operation], bool] = lambda operation: False


KERNELS: dict[tuple[type[Reduction], type[PairSet]], Kernels] = {
    (Dense, All): Kernels(dense.forward, dense.backward, reads_result=dense.reads_result),
    (Dense, Listed): Kernels(paired.forward, paired.backward),
    (Dense, Rowwise): Kernels(paired.forward, paired.backward),
    (Condensed, Triangle): Kernels(triangles.condensed_forward, triangles.condensed_backward, triangles.lacks_diagonal),
    (Packed, Triangle): Kernels(triangles.packed_forward, triangles.packed_backward, triangles.has_diagonal),
    (Matmul, All): Kernels(matmul.forward, matmul.backward),
    (Matmul, Sets): Kernels(matmul.forward, matmul.backward),
    (LogSumExp, All): Kernels(logsumexp.forward, logsumexp.backward),
    (LogSumExp, Sets): Kernels(logsumexp.forward, logsumexp.backward),
    (Contrast, Triangle): Kernels(contrast.forward, contrast.backward),
    (Contrast, Segments): Kernels(contrast.forward, contrast.backward),
    (Contrasts, SetTriangles): Kernels(contrast.forward_by_set, contrast.backward_by_set),
    (Nearest, All): Kernels(nearest.forward, None, nearest.ranks_distances),
    (Nearest, Sets): Kernels(nearest.forward, None, nearest.ranks_distances),
    (Farthest, All): Kernels(farthest.forward, None, farthest.measures_one_set),
    (Farthest, Sets): Kernels(farthest.forward, None, farthest.measures_one_set),
}


def has_reduction(operation: Operation) -> bool:
    kernels = KERNELS.get((type(operation.reduction), type(operation.pairs)))
    return kernels is not None and (kernels.condition is None or kernels.condition(operation))


def kernels_for(operation: Operation) -> Kernels:
    return KERNELS[type(operation.reduction), type(operation.pairs)]
