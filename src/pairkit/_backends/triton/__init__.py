"""The "triton" back end: fused kernels for CUDA tensors. Importing it imports Triton.

It knows a record only by its exact class, in the tables of measures.py, terms.py, pairsets.py and reductions/.
Any other operation goes to the "torch" back end; docs/gpu.md lists those.
"""

from torch import Tensor

from pairkit._backends.triton.measures import has_measure
from pairkit._backends.triton.pairsets import has_pair_set
from pairkit._backends.triton.profiles import has_profile
from pairkit._backends.triton.reductions import has_reduction, kernels_for
from pairkit._pairs.operation import Gradients, Operation


def supports(operation: Operation) -> bool:
    return has_measure(operation) and has_profile(operation) and has_pair_set(operation) and has_reduction(operation)


def forward(operation: Operation, result: Tensor) -> None:
    kernels_for(operation).forward(operation, result)


def reads_result(operation: Operation) -> bool:
    return supports(operation) and kernels_for(operation).reads_result(operation)


def sums_in_backward(operation: Operation) -> bool:
    return False


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    fill = kernels_for(operation).backward
    assert fill is not None, "the reduction has no derivative"
    fill(operation, result, upstream, gradients)
