"""Takes a task by the cheapest route that is right under the current PyTorch modes.

A derivative is a task like any other, so backward routes again and every order works on every route.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, Self, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx

Outputs: TypeAlias = tuple[Tensor, ...]
Route: TypeAlias = Literal[
    "direct",  # the work itself
    "autograd",  # the same, inside a cheap autograd.Function
    "transform",  # for vmap and grad: a Function with rules for them
    "operator",  # for compilers, tracers, dispatch modes and unusual tensors
    "formula",  # for the modes that silently get custom rules wrong, such as forward mode
    "onnx",  # the same, in calls that ONNX can express
]


def route_of(tensors: Sequence[Tensor], differentiable: bool = True) -> Route:
    """Work that has no derivative goes directly or by its operator."""
    if not modes.is_unwatched():
        if modes.is_exporting_onnx():
            return "onnx" if differentiable else _refuse_onnx()
        if modes.is_compiling():
            return "operator"
        if differentiable and modes.in_forward_mode() and modes.may_have_tangents(tensors):
            return "formula"
        if modes.in_transform():
            return "operator" if not differentiable else "transform" if modes.transforms_take_rules() else "formula"
        if modes.is_observed():
            return _indirect(tensors, differentiable)
    tracked = False
    for tensor in tensors:
        if not modes.is_plain(tensor):
            return _indirect(tensors, differentiable)
        tracked = tracked or (differentiable and tensor.requires_grad)
    return "autograd" if tracked and torch.is_grad_enabled() else "direct"


def _refuse_onnx() -> NoReturn:
    onnx.refuse("radius or random sampling", "they have no formula in tensor code")


def _indirect(tensors: Sequence[Tensor], differentiable: bool) -> Route:
    return "formula" if differentiable and any(map(modes.is_batched_cotangent, tensors)) else "operator"


class Task:
    """Differentiable work on some tensors, in each of the forms that a route may ask for."""

    __slots__ = ("tensors",)
    tensors: Sequence[Tensor]

    def holding(self, tensors: Sequence[Tensor]) -> Self:
        """The same work on other tensors."""
        raise NotImplementedError

    def execute(self) -> Outputs:
        """The tensors are plain."""
        raise NotImplementedError

    def execute_for_backward(self, needed: Sequence[bool]) -> Outputs:
        """The same, when these gradients will probably be asked for. Its backward may hold what it finds."""
        return self.execute()

    def allocate(self) -> Outputs:
        """Outputs of the right shapes and dtypes."""
        raise NotImplementedError

    def formula(self) -> Outputs:
        """As ordinary differentiable tensor code."""
        raise NotImplementedError

    def call_operator(self) -> Outputs:
        raise NotImplementedError

    def mapped(self, size: int, dims: Sequence[int | None], run: Callable[[Self], Outputs]) -> Outputs:
        """Its vmap rule. The outputs have the mapped dimension first."""
        raise NotImplementedError

    def backward(self, outputs: Outputs | None) -> tuple["Backward", Sequence[Tensor]]:
        """Its backward, and the tensors to save for it.

        If it is given the outputs, the backward may hold them and the saved tensors. Otherwise it must hold none.
        """
        raise NotImplementedError


# Takes the saved tensors, which gradients are needed, and the cotangents. Returns a gradient or None for each tensor.
Backward: TypeAlias = Callable[[Sequence[Tensor], Sequence[bool], Sequence[Tensor]], Sequence[Tensor | None]]


def run(task: Task, doubtful: Sequence[Tensor] | None = None) -> Outputs:
    """If `doubtful` is given, the task's other tensors are known to be plain, and no gradient is being recorded."""
    route = route_of(doubtful or task.tensors)
    if route == "direct":
        return task.execute()
    if route == "autograd":
        return _apply_direct(task, *task.tensors)
    if route == "transform":
        return _Transformable.apply(task, *task.tensors)
    if route == "operator":
        return task.call_operator()
    return task.formula() if route == "formula" else _translated_formula(task)


@onnx.translated
def _translated_formula(task: Task) -> Outputs:
    return task.formula()


def batch_first(
    tensors: Sequence[Tensor], dims: Sequence[int | None], size: int, is_own: Sequence[bool]
) -> tuple[list[Tensor], dict[int, torch.Size]]:
    """For the vmap rule of a task of matrices: makes the mapped dimension their first batch dimension.

    Each sample gets its own of those that `is_own` marks. Gives the shapes of the mapped ones too, by their places.
    """
    inputs = list(zip(tensors, dims, is_own, strict=True))
    rank = max(tensor.ndim - (dim is not None) for tensor, dim, _ in inputs)
    moved, shapes = list(tensors), {}
    for index, (tensor, dim, own) in enumerate(inputs):
        if dim is not None or own:
            tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            shapes[index] = tensor.shape
            moved[index] = tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]
    return moved, shapes


def run_inside_operator(task: Task) -> Outputs:
    """An operator's autograd kernel. It is written out because `register_autograd` gives zeros in forward mode."""
    if modes.is_exporting_onnx():
        # The tensor code around the operator was recorded untranslated, and would lose its accuracy.
        onnx.refuse("a program that holds its operators", "pass the original module to torch.onnx.export")
    if modes.in_forward_mode() or modes.in_transform():
        return task.formula()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in task.tensors):
        return _Dispatched.apply(task, *task.tensors)
    return _below_autograd(task)


def _below_autograd(task: Task) -> Outputs:
    with modes.below_autograd():
        return task.call_operator()


def _save(ctx: Any, task: Task, outputs: Outputs | None = None) -> None:
    ctx.pull_back, saved = task.backward(outputs)
    ctx.save_for_backward(*saved)


def _backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors  # raises if they are gone
    gradients = ctx.pull_back(saved, ctx.needs_input_grad[1:], cotangents)
    if not modes.is_graph_retained():
        ctx.pull_back = None  # what it holds goes with them
    return None, *gradients


class _Direct(torch.autograd.Function):
    """The `ctx` style costs a sixth of what `setup_context` does."""

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: Tensor) -> Outputs:
        is_hooked = modes.saved_tensors_are_hooked()
        outputs = task.execute() if is_hooked else task.execute_for_backward(ctx.needs_input_grad[1:])
        _save(ctx, task, None if is_hooked else outputs)
        return outputs

    backward = staticmethod(_backward)


_apply_direct = modes.apply_outside_transforms(_Direct)


class _Dispatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: Tensor) -> Outputs:
        task = task.holding(tensors)
        _save(ctx, task)
        return _below_autograd(task)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> Outputs:
        return run(task.holding(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        task, *tensors = inputs
        _save(ctx, task.holding(tensors))

    @staticmethod
    def vmap(info: Any, in_dims: Any, task: Task, *tensors: Tensor) -> tuple[Outputs, int]:
        return task.holding(tensors).mapped(info.batch_size, in_dims[1:], run), 0

    backward = staticmethod(_backward)
