"""Where a covariance matrix K + noise·I comes from: recipes that can write it packed, and take a gradient back."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes
from pairkit._dispatch.constants import constant
from pairkit._engine.request import pull_back, run
from pairkit._engine.several import outline_of, tensors_in
from pairkit._inputs.arguments import ArrayLike, warn
from pairkit._inputs.parameters import as_parameter, checked_beside
from pairkit._inputs.points import common_batch
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL, WITH_DIAGONAL
from pairkit._pairs.reductions import DENSE, Packed
from pairkit._pairs.shapes import batch_of
from pairkit.kernels import KernelLike, prepared
from pairkit.packed import _layout, _operations, _routines

Gradients: TypeAlias = tuple[Tensor | None, ...]


@dataclass(eq=False)
class Source:
    noise: Tensor  # (..., n), with the matrix's batch dimensions and dtype

    @property
    def n(self) -> int:
        return self.noise.shape[-1]

    def tensors(self) -> list[Tensor]:
        """All of them, for autograd to save and check."""
        raise NotImplementedError

    def outline(self) -> Callable[[Iterable[Tensor]], "Source"]:
        """Holds none of its tensors, and makes the source again from them."""
        raise NotImplementedError

    def build(self) -> Tensor:
        """Fresh packed data, which is differentiable."""
        return _Built.apply(self, *self.tensors())

    def fill(self) -> Tensor:
        """The packed data of K alone, outside autograd."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        """K alone, which is differentiable."""
        raise NotImplementedError

    def pull_back(self, needed: Sequence[bool], upstream: Tensor) -> Gradients:
        """From the gradient of the packed data to those of the tensors."""
        raise NotImplementedError


@dataclass(eq=False)
class DenseSource(Source):
    matrix: Tensor  # (..., n, n) and symmetric, as is its gradient

    def tensors(self) -> list[Tensor]:
        return [self.noise, self.matrix]

    def outline(self) -> Callable[[Iterable[Tensor]], Source]:
        return lambda tensors: DenseSource(*tensors)

    def fill(self) -> Tensor:
        # The transpose is what lies in packed order.
        return _routines.pack(self.n, self.matrix.mT)

    def dense(self) -> Tensor:
        return self.matrix

    def pull_back(self, needed: Sequence[bool], upstream: Tensor) -> Gradients:
        of_matrix = _operations.run("to_dense", self.n, _layout.scale_diagonal(upstream / 2, self.n, 2))
        return _layout.diagonal(upstream, self.n), of_matrix


@dataclass(eq=False)
class KernelSource(Source):
    passes: list[Operation]  # each gives packed data, with the whole batch
    backend: str

    def tensors(self) -> list[Tensor]:
        return [self.noise, *tensors_in(self.passes)]

    def outline(self) -> Callable[[Iterable[Tensor]], Source]:
        passes, backend = outline_of(self.passes), self.backend

        def again(tensors: Iterable[Tensor]) -> Source:
            rest = iter(tensors)
            return KernelSource(next(rest), passes(rest), backend)

        return again

    def build(self) -> Tensor:
        if modes.is_eager(*self.tensors()):
            return super().build()
        data = functools.reduce(torch.add, map(run, self.passes)).squeeze(-2)
        return data.index_add(-1, _layout.diagonal_places(self.n, data.device), self.noise)

    def fill(self) -> Tensor:
        """Further passes are added panel by panel, so a sum of kernels needs no second matrix."""
        first, *others = self.passes
        with _backends.backend(self.backend):
            data = run(first).squeeze(-2).detach()
            for part in others:
                x = part.x1.data
                for begin, end, top, rest in _layout.panels(data, self.n):
                    rows = _block(part, Points(x[..., begin:end, :]), Points(x[..., begin:, :]))
                    top.add_(rows[..., : end - begin].mT.tril())
                    rest.add_(rows[..., end - begin :].mT)
        return data

    def dense(self) -> Tensor:
        return functools.reduce(torch.add, (_block(part, part.x1, None) for part in self.passes))

    def pull_back(self, needed: Sequence[bool], upstream: Tensor) -> Gradients:
        needs = iter(needed)
        gradients = [_layout.diagonal(upstream, self.n) if next(needs) else None]
        for part in self.passes:
            own = list(itertools.islice(needs, len(part.tensors())))
            gradients += pull_back(part, self.backend, own, upstream.unsqueeze(-2))
        return tuple(gradients)


def _block(part: Operation, x1: Points, x2: Points | None) -> Tensor:
    return run(Operation(x1, x2, ALL, part.measure, part.profile, DENSE, part.dtype))


class _Built(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, *tensors: Tensor) -> Tensor:
        ctx.outline = source.outline()
        ctx.save_for_backward(*tensors)
        return source.fill().index_add_(-1, _layout.diagonal_places(source.n, source.noise.device), source.noise)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return (None, *ctx.outline(ctx.saved_tensors).pull_back(ctx.needs_input_grad[1:], upstream))


def dense_source(matrix: Tensor, noise: Tensor) -> DenseSource:
    """For eager code only. The noise is (..., 1) or (..., n)."""
    n, batch = matrix.shape[-1], common_batch({"the matrix": matrix, "noise": noise.unsqueeze(-1)})
    dtype = torch.promote_types(torch.result_type(matrix, noise), torch.float32)
    return DenseSource(noise.to(dtype).expand(*batch, n), matrix.to(dtype).expand(*batch, n, n))


def kernel_source(x: Tensor, kernel: KernelLike, noise: ArrayLike, dtype: torch.dtype) -> KernelSource:
    """Checks the kernel and the noise against the points."""
    n, dtype = x.shape[-2], torch.promote_types(dtype, torch.float32)
    column = as_noise(noise, x).unsqueeze(-1)
    passes = prepared(kernel).passes(x, None, {"noise": column})
    packed = [part.operation(WITH_DIAGONAL, Packed(), dtype) for part in passes]
    batch = batch_of([column, *tensors_in(packed)])
    if batch:
        packed = [part.holding({"x1": part.x1.data.expand(*batch, -1, -1)}) for part in packed]
    return KernelSource(column.squeeze(-1).to(dtype).expand(*batch, n), packed, _backends.choose(x))


def warn_of_noise(x: Tensor, source: KernelSource) -> None:
    """A batch that the points or the kernel share is meant."""
    if source.noise.ndim == 2 == x.ndim:
        of_kernel = [tensor for part in source.passes for name, tensor in part.tensors().items() if name != "x1"]
        if not batch_of(of_kernel):
            warn_of_rows("noise", source.noise.shape[:-1], x.shape[-2])


def warn_of_rows(name: str, batch: Sequence[int], n: int) -> None:
    """For a diagonal that alone gives its matrix a batch. A tracer would have to assume the answer."""
    if len(batch) == 1 and not modes.is_observed() and batch[0] == n > 1:
        warn(
            f"{name} has shape ({n}, 1) or ({n}, {n}), so it is read as a batch of {n} diagonals, with a result for "
            f"each. For one value a row, pass {name}.squeeze(-1) or {name}.diagonal(), of shape ({n},); if the batch "
            f"is meant, pass {name}[None]"
        )


def as_noise(noise: ArrayLike, x: Tensor) -> Tensor:
    n = x.shape[-2]
    if isinstance(noise, (float, int)):
        return constant((as_parameter("noise", noise),), x)
    tensor = torch.atleast_1d(checked_beside("noise", noise, x))
    if tensor.shape[-1] != 1 and tensor.shape[-1] != n:
        raise ValueError(f"noise has shape {tuple(tensor.shape)}; it must be a scalar, (..., 1) or (..., {n})")
    return tensor
