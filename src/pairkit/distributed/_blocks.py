"""Sums blocks of a kernel matrix as the shards come round, and sends each shard's gradient home.

Nothing that visits is kept: backward takes the shards round again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._engine.lowering import Term, lower
from pairkit._engine.routing import pull_back, run
from pairkit._formulas.job import Job
from pairkit._formulas.sinks import result_shape
from pairkit.distributed._agreement import Agreement, Described, fingerprint
from pairkit.distributed._ring import Ring, Shard, refuse_second_order
from pairkit.kernels import Kernel, terms_of

# Takes a sink, its option, x1, x2, left and right, and gives the kernel's result in float64.
Reduce = Callable[[str, float, Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]


class Tour(NamedTuple):
    ring: Ring
    rows: Sequence[int]  # of every rank's travelling shard
    steps: int
    # Takes the step, the tensors that stay, and those that are visiting. It must be linear in what `Reduce` gives.
    block: Callable[[Reduce, int, Shard, Shard], Tensor]
    title: str


def declare_kernel(agreement: Agreement, kernel: Kernel) -> tuple[Term, ...]:
    terms = terms_of(kernel)
    agreement.settings["kernel"] = Described(_mapped(terms, fingerprint), repr(kernel))
    needs = [tensor.requires_grad and torch.is_grad_enabled() for tensor in _parameters(terms)]
    agreement.settings["which kernel parameters need a gradient"] = needs
    return terms


def sum_blocks(tour: Tour, terms: tuple[Term, ...], staying: Shard, travelling: Shard) -> tuple[Tensor, Tensor]:
    """The block of this rank's own shard, and the sum of the others. Kernel parameters get this rank's share."""
    return _SumBlocks.apply(tour, terms, len(staying), len(travelling), *travelling, *staying, *_parameters(terms))


def _mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, tuple):
        items = [_mapped(item, function) for item in value]
        return Term(*items) if isinstance(value, Term) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value


def _parameters(terms: tuple[Term, ...]) -> list[Tensor]:
    distinct: dict[int, Tensor] = {}
    _mapped(terms, lambda tensor: distinct.setdefault(id(tensor), tensor))
    return list(distinct.values())


def _reduce(
    evaluate: Callable[..., Tensor],
    terms: tuple[Term, ...],
    sink: str,
    option: float,
    x1: Tensor,
    x2: Tensor | None,
    left: Tensor | None,
    right: Tensor | None,
) -> Tensor:
    parts = (
        evaluate(
            Job(sink, p.measure, 0.0, p.kinds, option, torch.float64), p.x1, p.x2, p.weights, p.params, left, right
        )
        for p in lower(terms, x1, x2, {})
    )
    return functools.reduce(torch.add, parts)


class _GradientOnly(torch.autograd.Function):
    """A job with zeros for its result, which spares backward from computing each block again."""

    @staticmethod
    def forward(ctx: Any, backend: str, job: Job, *operands: Any) -> Tensor:
        ctx.backend, ctx.job = backend, job
        ctx.save_for_backward(*operands)
        return operands[0].new_zeros(result_shape(job, operands), dtype=job.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *pull_back(ctx.job, ctx.backend, ctx.saved_tensors, _needs(ctx.saved_tensors), upstream)


def _needs(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [tensor is not None and tensor.requires_grad for tensor in tensors]


class _SumBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tour: Tour, terms: tuple[Term, ...], staying: int, travelling: int, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = tour, terms, staying, travelling, _backends.forced()
        ctx.save_for_backward(*tensors)
        sums = [tensors[0].new_zeros((), dtype=torch.float64)] * 2
        reduce = functools.partial(_reduce, run, terms)

        def add_block(step: int, visiting: Shard) -> None:
            sums[step > 0] = sums[step > 0] + tour.block(reduce, step, tensors[travelling:][:staying], visiting)

        tour.ring.circulate(tensors[:travelling], tour.rows, tour.steps, add_block, tour.title)
        return sums[0], sums[1]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        tour, terms, staying, travelling, backend = ctx.settings
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[4:]
        local = [t.detach().requires_grad_(need) for t, need in zip(tensors, needs, strict=True)][travelling:]
        stand_ins = {id(tensor): leaf for tensor, leaf in zip(_parameters(terms), local[staying:], strict=True)}
        terms = _mapped(terms, lambda tensor: stand_ins[id(tensor)])
        reduce = functools.partial(_reduce, functools.partial(_GradientOnly.apply, backend), terms)
        totals = [torch.zeros_like(t, dtype=torch.float64) for t, need in zip(tensors, needs, strict=True) if need]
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
