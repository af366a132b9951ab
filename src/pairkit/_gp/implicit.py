"""An iterative solve as a task for the router. Its derivatives are solves too, and do not go through the iterations."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pairkit._backends import progress
from pairkit._dispatch import modes, router
from pairkit._dispatch.operators import define_task
from pairkit._dispatch.precision import full_precision
from pairkit._dispatch.router import Outputs
from pairkit._engine.request import pull_back
from pairkit._engine.several import flattened_all, unflattened_all
from pairkit._gp import conjugate
from pairkit._gp.system import System
from pairkit._pairs.reductions import Matmul
from pairkit._pairs.shapes import batch_of
from pairkit.packed._batches import by_columns


class Limits(NamedTuple):
    tol: float
    max_iterations: int
    shows_progress: bool
    dtype: torch.dtype  # that the solution will be rounded to


def solve(system: System, b: Tensor, limits: Limits) -> Tensor:
    """`b` is (..., n, c), in the type of the noise."""
    return router.run(_Solve(system, b, limits))[0]


class _Solve(router.Task):
    def __init__(self, system: System, b: Tensor, limits: Limits) -> None:
        self.system, self.b, self.limits, self.tensors = system, b, limits, [b, *system.tensors()]

    def holding(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(self.system.outline()(tensors[1:]), tensors[0], self.limits)

    def allocate(self) -> Outputs:
        return (self.b.new_empty(*batch_of(self.tensors), *self.b.shape[-2:]),)

    def execute(self) -> Outputs:
        if 0 in (*batch_of(self.tensors), *self.b.shape):
            return self.allocate()
        tol, max_iterations, shows_progress, dtype = self.limits
        title = "kernel_solve" if shows_progress else ""
        with torch.no_grad(), full_precision(self.b), progress.reporting(title) as report:

            def of_columns(columns: Tensor) -> Tensor:
                return conjugate.solve(self.system, columns, dtype, tol, max_iterations, report)

            # Forward must not return a view, or the result could not be edited in place.
            return (self.allocate()[0].copy_(by_columns(of_columns, self.system.batch(), "y", self.b)),)

    def formula(self) -> Outputs:
        with full_precision(self.b):
            factor = torch.linalg.cholesky(self.system.kernel() + self.system.noise.squeeze(-1).diag_embed())
            half = torch.linalg.solve_triangular(factor, self.b, upper=False)
            return (torch.linalg.solve_triangular(factor.mT, half, upper=True),)

    def call_operator(self) -> Outputs:
        system = self.system
        flat, count = flattened_all([*system.passes, *system.exact]), len(system.passes)
        return (torch.ops.pairkit.solve(*flat, count, system.backend, *self.limits, self.tensors),)

    def mapped(self, size: int, dims: Sequence[int | None], run: Callable[[Self], Outputs]) -> Outputs:
        return run(self.holding(router.batch_first(self.tensors, dims, size, [False] * len(dims))[0]))

    def backward(self, outputs: Outputs | None) -> tuple[router.Backward, Sequence[Tensor]]:
        outline, limits = self.system.outline(), self.limits._replace(dtype=self.b.dtype)
        # Not a saved tensor: editing the result in place must cost another solve, not raise.
        kept = None if outputs is None else outputs[0].detach()
        edits = None if kept is None else modes.edit_count(kept)

        def backward(saved: Sequence[Tensor], needed: Sequence[bool], cotangents: Sequence[Tensor]) -> Any:
            b, system = saved[0], outline(saved[1:])
            adjoint = solve(system, cotangents[0], limits)
            gradients: list[Tensor | None] = [adjoint.sum_to_size(b.shape), *[None] * (len(saved) - 1)]
            if any(needed[1:]):
                is_fit = kept is not None and modes.edit_count(kept) == edits and not torch.is_grad_enabled()
                solution = kept if kept is not None and is_fit else solve(system, b, limits)
                gradients[1:] = _of_product(system, solution, -adjoint, needed[1:])
            return gradients

        return backward, self.tensors


def _of_product(system: System, v: Tensor, upstream: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of the system's tensors in its product with v."""
    needs = iter(needed)
    gradients = [(upstream * v).sum_to_size(system.noise.shape) if next(needs) else None]
    for part in system.passes:
        own = [*itertools.islice(needs, len(part.tensors())), False]
        gradients += pull_back(replace(part, reduction=Matmul(v), dtype=v.dtype), system.backend, own, upstream)[:-1]
    return gradients + [None for _ in needs]


def _task_of(records: str, settings: list[float], count: int, backend: str, *rest: Any) -> _Solve:
    *limits, (b, noise, *tensors) = rest
    passes = unflattened_all(records, settings, iter(tensors), b.dtype)
    return _Solve(System(passes[:count], noise, backend, passes[count:]), b, Limits(*limits))


define_task(
    "solve(str records, float[] settings, int count, str backend, float tol, SymInt max_iterations,"
    " bool progress, ScalarType dtype, Tensor[] tensors) -> Tensor",
    _task_of,
    reads_values=True,
)
