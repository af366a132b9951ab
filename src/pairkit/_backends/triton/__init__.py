"""The "triton" back end: fused kernels for CUDA tensors. Importing it imports Triton.

A job that it has no kernel for goes to the "torch" back end; docs/gpu.md lists those.
"""

from torch import Tensor

from pairkit._backends import tensor
from pairkit._backends.triton import dense, gradient, nearest, paired, reductions
from pairkit._backends.triton.measures import MEASURES
from pairkit._formulas.job import Job, Operands

# Each sink's forward and backward.
_SINKS = {
    "dense": (dense.fill, gradient.fill),
    "condensed": (dense.fill, gradient.fill),
    "packed": (dense.fill, gradient.fill),
    "matmul": (reductions.matmul, gradient.fill),
    "logsumexp": (reductions.logsumexp, gradient.fill),
    "contrast": (reductions.contrast, gradient.fill),
    "rowwise": (paired.fill, paired.fill_gradients),
    "indexed": (paired.fill, paired.fill_gradients),
    "nearest": (nearest.fill, tensor.backward),
}


def has_kernel(job: Job) -> bool:
    return job.measure in MEASURES and job.sink in _SINKS and not (job.terms and job.sink in ("rowwise", "indexed"))


def forward(job: Job, operands: Operands, result: Tensor) -> None:
    fill = _SINKS[job.sink][0] if has_kernel(job) else tensor.forward
    fill(job, operands, result)


def backward(job: Job, operands: Operands, result: Tensor | None, upstream: Tensor, gradients: Operands) -> None:
    fill = _SINKS[job.sink][1] if has_kernel(job) else tensor.backward
    fill(job, operands, result, upstream, gradients)
