"""An operation, or a derivative of it, as a task for the router."""

import itertools
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._backends import reference, transparent
from pairkit._dispatch import modes, router
from pairkit._dispatch.operators import define_task
from pairkit._dispatch.router import Outputs
from pairkit._engine import losses
from pairkit._engine.flattening import flattened, unflattened
from pairkit._inputs.extents import check_extent
from pairkit._pairs.derivatives import Masks, mask_of, picked
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.shapes import batch_of


def run(operation: Operation) -> Tensor:
    """The operation's result. Its tensors must already be valid."""
    return router.run(Request(operation, _backends.forced()))[0]


def pull_back(operation: Operation, backend: str, needed: Sequence[bool], upstream: Tensor) -> list[Tensor | None]:
    """The needed gradients of an operation's tensors, for a caller that has its own backward."""
    if not any(needed):
        return [None] * len(needed)
    return in_their_places(router.run(Request(operation, backend, (mask_of(needed),), (upstream,))), needed)


def in_their_places(gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    found = iter(gradients)
    return [next(found) if need else None for need in needed]


def _new_gradient(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


class Request(router.Task):
    """`backend` is the one that was forced, or "". A first derivative may be given forward's result, to save work."""

    __slots__ = ("backend", "early", "masks", "named", "operation", "result")

    def __init__(
        self,
        operation: Operation,
        backend: str,
        masks: Masks = (),
        cotangents: Sequence[Tensor] = (),
        result: Tensor | None = None,
        named: dict[str, Tensor] | None = None,
    ) -> None:
        self.operation, self.backend, self.masks, self.result = operation, backend, masks, result
        # Of a loss: its gradients for an incoming one of 1, if forward has found them.
        self.early: Gradients = {}
        self.named: dict[str, Any] = named or operation.tensors()
        self.tensors = [*self.named.values(), *cotangents]

    def holding(self, tensors: Sequence[Tensor]) -> Self:
        operation = self.operation.holding(dict(zip(self.named, tensors, strict=False)))
        return type(self)(operation, self.backend, self.masks, tensors[len(self.named) :])

    def allocate(self) -> Outputs:
        if not self.masks:
            return (self._new_result(),)
        return tuple([_new_gradient(self.tensors[index]) for index in picked(self.masks[-1])])

    def _new_result(self) -> Tensor:
        operation = self.operation
        x1, shape = operation.x1.data, batch_of(self.tensors) + operation.reduction.shape(operation)
        # Torch takes as long to parse these keywords as to allocate.
        return x1.new_empty(*shape) if x1.dtype is operation.dtype else x1.new_empty(*shape, dtype=operation.dtype)

    def execute(self) -> Outputs:
        if not self.masks:
            result = self._new_result()
            _backends.serving(self.operation, self.backend, result).forward(self.operation, result)
            return (result,)
        outputs = tuple(self.early.values()) or self.allocate()
        if modes.saved_tensors_are_hooked():
            # The caller's checkpointing must not see the private graphs of the reference back end.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                self._differentiate(outputs)
        else:
            self._differentiate(outputs)
        return outputs

    def execute_for_backward(self, needed: Sequence[bool]) -> Outputs:
        """A loss takes one pass over the pairs, and not two."""
        operation = self.operation
        if self.masks or not operation.reduction.is_scalar:
            return self.execute()
        result, wanted = self._new_result(), dict(itertools.compress(self.named.items(), needed))
        serving = _backends.serving(operation, self.backend, result)
        if not losses.is_loss(operation, serving, result, wanted.values()):
            return self.execute()
        self.early = {name: _new_gradient(tensor) for name, tensor in wanted.items()}
        serving.backward(operation, None, torch.ones_like(result), {**self.early, "result": result})
        return (result,)

    def _differentiate(self, outputs: Outputs) -> None:
        operation, result, names = self.operation, self.result, tuple(self.named)
        if len(self.masks) > 1:
            reference.evaluate(operation, self.masks, self.tensors[len(names) :], outputs)
            return
        upstream, gradients = self.tensors[-1], {}
        for place, index in enumerate(picked(self.masks[0])):
            gradients[names[index]] = outputs[place]
        if gradients := operation.reduction.pull_back(operation, upstream, gradients, self._compute):
            if result is None and operation.reduction.needs_result:
                result = self._compute(operation)
            serving = _backends.serving(operation, self.backend, upstream)
            # Also where forward has not found them, so that a repeated backward has the same bits.
            if operation.reduction.is_scalar and losses.is_loss(operation, serving, upstream, gradients.values()):
                if not self.early:
                    serving.backward(operation, None, torch.ones_like(upstream), gradients)
                if losses.scale(gradients, upstream):
                    return
            serving.backward(operation, result, upstream, gradients)

    def _compute(self, operation: Operation) -> Tensor:
        return Request(operation, self.backend).execute()[0]

    def formula(self) -> Outputs:
        return transparent.evaluate(self.operation, self.masks, self.tensors[len(self.named) :])

    def call_operator(self) -> Outputs:
        settings = (" ".join(list(self.named)), self.operation.dtype, self.backend, list(self.masks))
        return tuple(torch.ops.pairkit.operation(*flattened(self.operation), *settings, list(self.tensors)))

    def mapped(self, size: int, dims: Sequence[int | None], run: Callable[[Self], Outputs]) -> Outputs:
        # Each sample has its own gradient, even of an input that they share, and so its own cotangents.
        is_own = [i >= len(self.named) or any(mask >> i & 1 for mask in self.masks) for i in range(len(self.tensors))]
        tensors, shapes = router.batch_first(self.tensors, dims, size, is_own)
        outputs = run(self.holding(tensors))
        if not self.masks:
            return outputs
        return tuple(out.reshape(shapes[index]) for out, index in zip(outputs, picked(self.masks[-1]), strict=True))

    def backward(self, outputs: Outputs | None) -> tuple[router.Backward, Sequence[Tensor]]:
        operation, named, backend, masks, result = self.operation, self.named, self.backend, self.masks, None
        early = self.early
        if outputs is None:
            named = dict.fromkeys(named)
            operation = operation.holding(named)
        elif not masks and _is_worth_keeping(operation, backend, outputs[0]):
            # Not a saved tensor: editing the result in place must cost a recomputation, not raise.
            result = outputs[0].detach()

        def backward(saved: Sequence[Tensor], needed: Sequence[bool], cotangents: Sequence[Tensor]) -> Any:
            nonlocal result, early
            found, early = early, {}
            kept, result = result if result is not None and modes.edit_count(result) == 0 else None, None
            order = (*masks, mask_of(needed))
            if all(map(is_, saved, named.values())) and not (masks or torch.is_grad_enabled()):
                # Small calls notice making the operation again, and asking again about its tensors.
                derivative = Request(operation, backend, order, cotangents, kept, named)
                if found and list(found) == list(itertools.compress(named, needed)):
                    derivative.early = found
                return in_their_places(router.run(derivative, cotangents), needed)
            again = operation.holding(dict(zip(named, saved, strict=False)))
            derivative = Request(again, backend, order, (*saved[len(named) :], *cotangents), kept)
            return in_their_places(router.run(derivative), needed)

        return backward, self.tensors


def _is_worth_keeping(operation: Operation, backend: str, result: Tensor) -> bool:
    """Of its result, for backward."""
    if operation.reduction.needs_result:
        return True
    can = operation.profile is None and operation.measure.reuses_result
    return can and _backends.load(_backends.resolve(backend, result)).reads_result(operation)


def _request_of(
    records: str, settings: list[float], names: str, dtype: torch.dtype, backend: str, masks: list[int], tensors: Any
) -> Request:
    named = dict(zip(names.split(), tensors, strict=False))
    return Request(unflattened(records, settings, named, dtype), backend, tuple(masks), tensors[len(named) :])


define_task(
    "operation(str records, float[] settings, str names, ScalarType dtype, str backend, int[] masks, Tensor[] tensors)"
    " -> Tensor[]",
    _request_of,
    lambda request: check_extent(request.named["x1"], request.named.get("x2")),
)
