"""The native kernels."""

import torch
from torch import Tensor

from pairkit import _native
from pairkit._backends.progress import listener
from pairkit._formulas.job import Job, Operands


def forward(job: Job, operands: Operands, result: Tensor) -> None:
    _native.module.forward(job, operands, result, torch.get_num_threads(), listener.report)


def backward(job: Job, operands: Operands, result: Tensor | None, upstream: Tensor, gradients: Operands) -> None:
    _native.module.backward(job, operands, result, upstream, gradients, torch.get_num_threads())
