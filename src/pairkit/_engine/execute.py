"""Allocates the outputs of a job or one of its derivatives, and has a back end fill them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit import _backends, _modes
from pairkit._backends import tensor as tensor_backend
from pairkit._formulas.derivatives import Masks, picked
from pairkit._formulas.job import OPERAND_COUNT, RIGHT, Job, Operands, second_points
from pairkit._formulas.sinks import result_shape


class Request(NamedTuple):
    job: Job
    backend: str  # the one that was forced, or ""
    masks: Masks  # which derivative


def allocate(request: Request, inputs: Operands) -> tuple[Tensor, ...]:
    job, _, masks = request
    if masks:
        return tuple([torch.empty_like(inputs[i], memory_format=torch.contiguous_format) for i in picked(masks[-1])])
    shape, x1 = result_shape(job, inputs), inputs[0]
    # Torch takes as long to parse these keywords as to allocate.
    return (x1.new_empty(*shape) if x1.dtype is job.dtype else x1.new_empty(*shape, dtype=job.dtype),)


def execute(request: Request, inputs: Operands, result: Tensor | None = None) -> tuple[Tensor, ...]:
    """Takes plain tensors only. A first derivative may be given forward's result, to save work."""
    outputs = allocate(request, inputs)
    job, forced, masks = request
    if not masks:
        _backend(forced, inputs, outputs[0]).forward(job, inputs, outputs[0])
    elif _modes.saved_tensors_are_hooked():
        # The caller's checkpointing must not see the private graphs of the "torch" back end.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            _differentiate(request, inputs, result, outputs)
    else:
        _differentiate(request, inputs, result, outputs)
    return outputs


def _backend(forced: str, inputs: Operands, like_result: Tensor) -> _backends.Backend:
    name, x2 = _backends.resolve(forced, like_result), inputs[1]
    filled = like_result.numel() and inputs[0].numel() and (x2 is None or x2.numel())
    return _backends.load(name if filled else "torch")


def _differentiate(request: Request, inputs: Operands, result: Tensor | None, outputs: tuple[Tensor, ...]) -> None:
    job, forced, masks = request
    if len(masks) > 1:
        tensor_backend.evaluate(job, masks, inputs, outputs)
        return
    operands, upstream = inputs[:OPERAND_COUNT], inputs[OPERAND_COUNT]
    gradients: list[Tensor | None] = [None] * OPERAND_COUNT
    for index, gradient in zip(picked(masks[0]), outputs, strict=True):
        gradients[index] = gradient
    if job.sink == "logsumexp" and result is None:
        (result,) = execute(Request(job, forced, ()), operands)
    if job.sink == "matmul" and (of_v := gradients[RIGHT]) is not None:
        of_v.copy_(_transposed_product(job, forced, operands, upstream).sum_to_size(of_v.shape))
        gradients[RIGHT] = None
        if len(outputs) == 1:
            return
    _backend(forced, operands, upstream).backward(job, operands, result, upstream, tuple(gradients))


def _transposed_product(job: Job, forced: str, operands: Operands, upstream: Tensor) -> Tensor:
    """Kᵀ @ upstream, to which a row whose upstream is 0 adds 0, whatever it holds."""
    x1, x2, weights, params = operands[:4]
    request = Request(job._replace(dtype=torch.promote_types(job.dtype, torch.float32)), forced, ())

    def product(rows: Tensor | None) -> Tensor:
        return execute(request, (second_points(operands), rows, weights, params, None, upstream))[0]

    # Masking costs a copy of the points, and the symmetry of one set.
    if upstream.is_cpu and math.isfinite((plain := product(None if x2 is None else x1)).sum()):
        return plain
    pulled = upstream.any(-1, keepdim=True)
    return torch.where(pulled.any(-2, keepdim=True), product(torch.where(pulled, x1, 0)), 0)
