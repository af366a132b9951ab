"""Takes a job to a back end by the cheapest route that is right under the current PyTorch modes.

1. Forward mode: differentiable tensor code.
2. ``vmap`` and ``grad``: a Function with rules for them.
3. Compilers, tracers, dispatch modes and unusual tensors: the operator ``pairkit::pairs``.
4. Otherwise the back end directly, inside a Function only if a gradient is needed.

A derivative is a request like any other, so backward routes again and every order works on every route.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pairkit import _backends, _modes
from pairkit._engine import transparent
from pairkit._engine.execute import Request, allocate, execute
from pairkit._engine.points import check_extent
from pairkit._engine.rules import register_rules
from pairkit._formulas.derivatives import mask_of, picked
from pairkit._formulas.job import OPERAND_COUNT, Job, Operands
from pairkit._formulas.measures import MEASURES

# From this width on, reading the result in backward is faster than computing it again.
_REUSE_WIDTH = 32


def run(
    job: Job,
    x1: Tensor,
    x2: Tensor | None = None,
    weights: Tensor | None = None,
    params: Tensor | None = None,
    left: Tensor | None = None,
    right: Tensor | None = None,
) -> Tensor:
    """The job's result. The operands must already be valid."""
    return _route(Request(job, _backends.forced(), ()), (x1, x2, weights, params, left, right))[0]


def pull_back(
    job: Job, backend: str, operands: Operands, needed: Sequence[bool], upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """The needed gradients of a job's first few operands, for a caller that has its own backward."""
    inputs = (*operands, *[None] * (OPERAND_COUNT - len(operands)), upstream)
    gradients = iter(_route(Request(job, backend, (mask_of(needed),)), inputs) if any(needed) else ())
    return tuple([next(gradients) if need else None for need in needed])


def _route(request: Request, inputs: Operands, result: Tensor | None = None) -> tuple[Tensor, ...]:
    if _modes.is_compiling():
        return _call_operator(request, inputs)
    if _modes.in_forward_mode() and _modes.may_have_tangents(inputs):
        return transparent.evaluate(request, inputs)
    if _modes.in_transform():
        if _modes.transforms_take_rules():
            return _Transformable.apply(request, *inputs)
        return transparent.evaluate(request, inputs)
    plain, tracked = not _modes.is_observed(), False
    for tensor in inputs:
        if tensor is not None:
            plain = plain and _modes.is_plain(tensor)
            tracked = tracked or tensor.requires_grad
    if not plain:
        if any(tensor is not None and _modes.is_batched_cotangent(tensor) for tensor in inputs):
            return transparent.evaluate(request, inputs)
        return _call_operator(request, inputs)
    if tracked and torch.is_grad_enabled():
        return _apply_direct(request, *inputs)
    return execute(request, inputs, result)


def _save(ctx: Any, request: Request, inputs: Operands) -> None:
    ctx.request, ctx.result = request, None
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    job, backend, masks = ctx.request
    result, ctx.result = ctx.result, None
    if result is not None and _modes.edit_count(result) != 0:
        result = None
    needed = ctx.needs_input_grad
    request = Request(job, backend, (*masks, mask_of(needed[1:])))
    gradients = iter(_route(request, (*ctx.saved_tensors, *cotangents), result))
    return tuple([next(gradients) if need else None for need in needed])


class _Direct(torch.autograd.Function):
    """The `ctx` style costs a sixth of what `setup_context` does."""

    @staticmethod
    def forward(ctx: Any, request: Request, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, request, inputs)
        outputs = execute(request, inputs)
        job = request.job
        worth_keeping = job.sink == "logsumexp" or (
            inputs[0].shape[-1] >= _REUSE_WIDTH and MEASURES[job.measure].reuses_result and not job.terms
        )
        # Not a saved tensor: editing the result in place must cost a recomputation, not raise.
        if worth_keeping and not request.masks and not _modes.saved_tensors_are_hooked():
            ctx.result = outputs[0].detach()
        return outputs

    backward = staticmethod(_backward)


_apply_direct = _modes.apply_outside_transforms(_Direct)


def _batched(
    info: Any, dims: Operands, request: Request, inputs: Operands, route: Callable[..., tuple[Tensor, ...]]
) -> tuple[Tensor, ...]:
    """Makes the mapped dimension the first batch dimension."""
    rank = max(tensor.ndim - (dim is not None) for tensor, dim in zip(inputs, dims, strict=True) if tensor is not None)
    # Each sample has its own gradient, even of an input that they share.
    differentiated = picked(request.masks[-1]) if request.masks else ()
    mapped, shapes = list(inputs), {}
    for index, (tensor, dim) in enumerate(zip(inputs, dims, strict=True)):
        # A lower order's outputs are per sample too, as are their cotangents.
        per_sample = index >= OPERAND_COUNT or any(mask >> index & 1 for mask in request.masks)
        if dim is not None or per_sample:
            tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            shapes[index] = tensor.shape
            mapped[index] = tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]
    outputs = route(request, tuple(mapped))
    if not request.masks:
        return outputs
    return tuple(output.reshape(shapes[index]) for output, index in zip(outputs, differentiated, strict=True))


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(request: Request, *inputs: Any) -> tuple[Tensor, ...]:
        return _route(request, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Operands, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: Any, in_dims: Operands, request: Request, *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        return _batched(info, in_dims[1:], request, inputs, _route), 0

    backward = staticmethod(_backward)


_library = torch.library.Library("pairkit", "FRAGMENT")
_library.define(
    "pairs(str sink, str measure, float p, int[] terms, float option, ScalarType dtype, str backend, int[] masks,"
    " int[] slots, Tensor[] tensors) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


def _call_operator(request: Request, inputs: Operands) -> tuple[Tensor, ...]:
    slots = [index for index, tensor in enumerate(inputs) if tensor is not None]
    tensors = [inputs[index] for index in slots]
    sink, measure, p, terms, option, dtype = request.job
    settings = (sink, measure, p, list(terms), option, dtype, request.backend, list(request.masks))
    return tuple(torch.ops.pairkit.pairs(*settings, slots, tensors))


def _spread(slots: list[int], values: Operands) -> Operands:
    by_slot = dict(zip(slots, values, strict=True))
    return tuple(by_slot.get(index) for index in range(max(slots[-1] + 1, OPERAND_COUNT)))


def _unpack(arguments: Operands) -> tuple[Request, Operands]:
    sink, measure, p, terms, option, dtype, backend, masks, slots, tensors = arguments
    return Request(Job(sink, measure, p, tuple(terms), option, dtype), backend, tuple(masks)), _spread(slots, tensors)


class _Dispatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, request, inputs)
        return _below_autograd(request, inputs)

    backward = staticmethod(_backward)


def _below_autograd(request: Request, inputs: Operands) -> tuple[Tensor, ...]:
    with _modes.below_autograd():
        return _call_operator(request, inputs)


def _operator_autograd(*arguments: Any) -> list[Tensor]:
    """Written out because `register_autograd` gives zeros in forward mode."""
    request, inputs = _unpack(arguments)
    if _modes.in_forward_mode() or _modes.in_transform():
        return list(transparent.evaluate(request, inputs))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments[-1]):
        return list(_Dispatched.apply(request, *inputs))
    return list(_below_autograd(request, inputs))


def _operator_kernel(*arguments: Any) -> list[Tensor]:
    request, inputs = _unpack(arguments)
    check_extent(inputs[0], inputs[1])
    return list(execute(request, tuple(None if t is None else t.resolve_neg() for t in inputs)))


def _operator_vmap(info: Any, in_dims: Operands, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    request, inputs = _unpack(arguments)
    outputs = _batched(info, _spread(arguments[-2], in_dims[-1]), request, inputs, _call_operator)
    return list(outputs), [0] * len(outputs)


_library.impl("pairs", _operator_kernel, "CompositeExplicitAutograd")
_library.impl("pairs", _operator_autograd, "Autograd")
register_rules(_library, "pairs", lambda *args: list(allocate(*_unpack(args))), _operator_vmap)
