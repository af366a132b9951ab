"""The matrix K + noise·I of an iterative solve, which is only ever multiplied or read a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pairkit._engine.several import outline_of, sum_of, tensors_in
from pairkit._kernels.passes import diagonal_of
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.reductions import Matmul
from pairkit._pairs.shapes import batch_of


@dataclass(eq=False)
class System:
    passes: Sequence[Operation]  # each gives its part of K, densely
    noise: Tensor  # (..., n, 1), in the type that is computed in
    backend: str
    # The same passes in the widest float, if making them rounded the points. They only check a solution.
    exact: Sequence[Operation] = ()

    def tensors(self) -> list[Tensor]:
        return [self.noise, *tensors_in([*self.passes, *self.exact])]

    def outline(self) -> Callable[[Sequence[Tensor]], "System"]:
        """Holds none of its tensors, and makes the system again from them."""
        passes, exact, backend = outline_of(self.passes), outline_of(self.exact), self.backend

        def again(tensors: Sequence[Tensor]) -> System:
            rest = iter(tensors[1:])
            return System(passes(rest), tensors[0], backend, exact(rest))

        return again

    def batch(self) -> tuple[int, ...]:
        return batch_of(self.tensors())

    def times(self, v: Tensor) -> Tensor:
        """In the type of `v`, though the kernel is computed in that of the points."""
        return (
            sum_of([replace(part, reduction=Matmul(v), dtype=v.dtype) for part in self.passes], self.backend)
            + self.noise * v
        )

    def widened(self, dtype: torch.dtype) -> "System":
        passes = self.exact or [part.holding({"x1": part.x1.data.to(dtype)}) for part in self.passes]
        return System(passes, self.noise, self.backend)

    def kernel(self) -> Tensor:
        return sum_of(self.passes, self.backend)

    def kernel_rows(self, numbers: Tensor) -> Tensor:
        """(..., rows, n), from numbers (..., rows) that have the whole batch."""
        parts = []
        for part in self.passes:
            points = part.x1.data.expand(*numbers.shape[:-1], -1, -1)
            rows = points.gather(-2, numbers.unsqueeze(-1).expand(*numbers.shape, points.shape[-1]))
            parts.append(replace(part, x1=Points(rows), x2=part.x1))
        return sum_of(parts, self.backend)

    def kernel_diagonal(self) -> Tensor:
        """(..., n)"""
        return diagonal_of(self.passes, self.noise.dtype, self.backend).squeeze(-1)
