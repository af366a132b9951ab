"""Sums blocks of a kernel matrix as the shards come round, and sends each shard's gradient home.

Nothing that visits is kept: backward takes the shards round again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch.floats import widest
from pairkit._engine.request import pull_back, run
from pairkit._kernels.prepared import PreparedKernel, prepare
from pairkit._kernels.summands import holding, mapped, tensors_of
from pairkit._pairs.operation import Operation, PairSet, Reduction
from pairkit.distributed._agreement import Agreement, Described, fingerprint
from pairkit.distributed._ring import Ring, Shard, refuse_second_order
from pairkit.kernels import KernelLike, prepared

# Takes x1 and x2, and gives the kernel's result in the widest float.
Reduce = Callable[[Tensor, Tensor | None, PairSet, Reduction], Tensor]


class Tour(NamedTuple):
    ring: Ring
    rows: Sequence[int]  # of every rank's travelling shard
    steps: int
    # Takes the step, the tensors that stay, and those that are visiting. It must be linear in what `Reduce` gives.
    block: Callable[[Reduce, int, Shard, Shard], Tensor]
    title: str


def declare_kernel(agreement: Agreement, kernel: KernelLike) -> PreparedKernel:
    ready = prepared(kernel)
    agreement.settings["kernel"] = Described(mapped(ready.summands, fingerprint), repr(kernel))
    needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors_of(ready.summands)]
    agreement.settings["which kernel parameters need a gradient"] = needs
    return ready


def sum_blocks(tour: Tour, kernel: PreparedKernel, staying: Shard, travelling: Shard) -> tuple[Tensor, Tensor]:
    """The block of this rank's own shard, and the sum of the others. Kernel parameters get this rank's share."""
    parameters = tensors_of(kernel.summands)
    return _SumBlocks.apply(tour, kernel, len(staying), len(travelling), *travelling, *staying, *parameters)


def _reducer(kernel: PreparedKernel, evaluate: Callable[[Operation], Tensor]) -> Reduce:
    def reduce(x1: Tensor, x2: Tensor | None, pairs: PairSet, reduction: Reduction) -> Tensor:
        parts = (evaluate(part.operation(pairs, reduction, widest(x1))) for part in kernel.passes(x1, x2, {}))
        return functools.reduce(torch.add, parts)

    return reduce


class _GradientOnly(torch.autograd.Function):
    """An operation with zeros for its result, which spares backward from computing each block again."""

    @staticmethod
    def forward(ctx: Any, backend: str, operation: Operation, *tensors: Tensor) -> Tensor:
        ctx.backend, ctx.outline = backend, operation.outline()
        ctx.save_for_backward(*tensors)
        return operation.x1.data.new_zeros(operation.shape(), dtype=operation.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *pull_back(ctx.outline(ctx.saved_tensors), ctx.backend, ctx.needs_input_grad[2:], upstream)


class _SumBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tour: Tour, kernel: PreparedKernel, staying: int, travelling: int, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = tour, kernel, staying, travelling, _backends.forced()
        ctx.save_for_backward(*tensors)
        sums = [tensors[0].new_zeros((), dtype=widest(tensors[0]))] * 2
        reduce = _reducer(kernel, run)

        def add_block(step: int, visiting: Shard) -> None:
            sums[step > 0] = sums[step > 0] + tour.block(reduce, step, tensors[travelling:][:staying], visiting)

        tour.ring.circulate(tensors[:travelling], tour.rows, tour.steps, add_block, tour.title)
        return sums[0], sums[1]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        tour, kernel, staying, travelling, backend = ctx.settings
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[4:]
        local = [t.detach().requires_grad_(need) for t, need in zip(tensors, needs, strict=True)][travelling:]
        kernel = prepare(holding(kernel.summands, local[staying:]))
        reduce = _reducer(kernel, lambda block: _GradientOnly.apply(backend, block, *block.tensors().values()))
        totals = [torch.zeros_like(t, dtype=widest(t)) for t, need in zip(tensors, needs, strict=True) if need]
        homing = sum(needs[:travelling])
        returning: Callable[[], Shard] = tuple

        def pull_block(step: int, visiting: Shard) -> None:
            nonlocal returning
            visitors = [t.detach().requires_grad_(need) for t, need in zip(visiting, needs, strict=False)]
            with torch.enable_grad():
                loss = (tour.block(reduce, step, local[:staying], visitors) * upstreams[step > 0]).sum()
            gradients = torch.autograd.grad(
                loss, [t for t in visitors + local if t.requires_grad], materialize_grads=True
            )
            _add(totals[homing:], gradients[homing:])
            _add(totals, returning() if step else gradients[:homing])
            if step:
                returning = tour.ring.exchange(gradients[:homing], -step, tour.rows[tour.ring.rank])

        tour.ring.circulate(tensors[:travelling], tour.rows, tour.steps, pull_block)
        _add(totals, returning())
        found = iter(totals)
        return None, None, None, None, *[next(found) if need else None for need in needs]


def _add(totals: Shard, parts: Shard) -> None:
    for total, part in zip(totals, parts, strict=False):
        total.add_(part)
