"""Where a covariance matrix comes from: recipes that can write it packed, and take a gradient back.

A source's tensors are passed to its methods, so that autograd can save and check them. The first is the noise
(..., n), which has the matrix's batch dimensions and dtype.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pairkit import _backends, _modes
from pairkit._arguments import ArrayLike, warn
from pairkit._engine import routing
from pairkit._engine.constants import constant
from pairkit._engine.lowering import lower
from pairkit._engine.parameters import as_parameter, checked_beside
from pairkit._engine.points import common_batch
from pairkit._formulas.job import Job
from pairkit.kernels import Kernel, terms_of
from pairkit.packed import layout, operations, routines

Gradients = tuple[Tensor | None, ...]


class Source(Protocol):
    @property
    def n(self) -> int: ...

    def build(self, tensors: Sequence[Any]) -> Tensor:
        """Fresh packed data, which is differentiable."""

    def dense(self, tensors: Sequence[Any]) -> Tensor:
        """K without the noise, which is differentiable."""

    def pull_back(self, tensors: Sequence[Any], needed: Sequence[bool], upstream: Tensor) -> Gradients: ...


class DenseSource(NamedTuple):
    """K + noise·I. The tensors are the noise (..., n) and a symmetric K (..., n, n), whose gradient is symmetric."""

    n: int

    def build(self, tensors: Sequence[Any]) -> Tensor:
        return _Built.apply(self, *tensors)

    def dense(self, tensors: Sequence[Any]) -> Tensor:
        return tensors[1]

    def fill(self, tensors: Sequence[Any]) -> Tensor:
        # The transpose is what lies in packed order.
        data = routines.pack(self.n, tensors[1].mT)
        return data.index_add_(-1, layout.diagonal_places(self.n, data.device), tensors[0])

    def pull_back(self, tensors: Sequence[Any], needed: Sequence[bool], upstream: Tensor) -> Gradients:
        of_matrix = operations.run("to_dense", self.n, layout.scale_diagonal(upstream / 2, self.n, 2))
        return layout.diagonal(upstream, self.n), of_matrix


class KernelSource(NamedTuple):
    """K + noise·I. The tensors are the noise (..., n), then the points, weights and parameters of each job."""

    n: int
    jobs: tuple[Job, ...]
    backend: str

    def _operands(self, tensors: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [(tensors[i], None, tensors[i + 1], tensors[i + 2]) for i in range(1, len(tensors), 3)]

    def _sum(self, sink: str, tensors: Sequence[Any]) -> Tensor:
        work = zip(self.jobs, self._operands(tensors), strict=True)
        return functools.reduce(torch.add, (routing.run(Job(sink, *job[1:]), *operands) for job, operands in work))

    def build(self, tensors: Sequence[Any]) -> Tensor:
        if _modes.is_eager(*tensors):
            return _Built.apply(self, *tensors)
        places = layout.diagonal_places(self.n, tensors[0].device)
        return self._sum("packed", tensors).squeeze(-2).index_add(-1, places, tensors[0])

    def dense(self, tensors: Sequence[Any]) -> Tensor:
        return self._sum("dense", tensors)

    def fill(self, tensors: Sequence[Any]) -> Tensor:
        """Further jobs are added panel by panel, so a sum of kernels needs no second matrix."""
        (first, operands), *others = zip(self.jobs, self._operands(tensors), strict=True)
        with _backends.backend(self.backend):
            data = routing.run(first, *operands).squeeze(-2).detach()
            for job, (x, _, weights, params) in others:
                for begin, end, top, rest in layout.panels(data, self.n):
                    rows = routing.run(
                        job._replace(sink="dense"), x[..., begin:end, :], x[..., begin:, :], weights, params
                    )
                    top.add_(rows[..., : end - begin].mT.tril())
                    rest.add_(rows[..., end - begin :].mT)
        return data.index_add_(-1, layout.diagonal_places(self.n, data.device), tensors[0])

    def pull_back(self, tensors: Sequence[Any], needed: Sequence[bool], upstream: Tensor) -> Gradients:
        gradients: list[Tensor | None] = [layout.diagonal(upstream, self.n) if needed[0] else None]
        for job, operands, wanted in zip(self.jobs, self._operands(tensors), self._operands(needed), strict=True):
            of_x, _, of_weights, of_params = routing.pull_back(
                job, self.backend, operands, [bool(need) for need in wanted], upstream.unsqueeze(-2)
            )
            gradients += [of_x, of_weights, of_params]
        return tuple(gradients)


class _Built(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: DenseSource | KernelSource, *tensors: Any) -> Tensor:
        ctx.source = source
        ctx.save_for_backward(*tensors)
        return source.fill(tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return (None, *ctx.source.pull_back(ctx.saved_tensors, ctx.needs_input_grad[1:], upstream))


def dense_source(matrix: Tensor, noise: Tensor) -> tuple[DenseSource, list[Any]]:
    """For eager code only. The noise is (..., 1) or (..., n)."""
    n, batch = matrix.shape[-1], common_batch({"the matrix": matrix, "noise": noise.unsqueeze(-1)})
    dtype = torch.promote_types(torch.result_type(matrix, noise), torch.float32)
    return DenseSource(n), [noise.to(dtype).expand(*batch, n), matrix.to(dtype).expand(*batch, n, n)]


def kernel_source(x: Tensor, kernel: Kernel, noise: ArrayLike, dtype: torch.dtype) -> tuple[KernelSource, list[Any]]:
    """Checks the kernel and the noise against the points. Every job gets the whole batch."""
    n, dtype = x.shape[-2], torch.promote_types(dtype, torch.float32)
    noise = _as_noise(noise, x)
    passes = lower(terms_of(kernel), x, None, {"noise": noise.unsqueeze(-1)})
    operands = [operand for part in passes for operand in (part.x1, part.weights, part.params)]
    batch = common_batch({str(index): matrix for index, matrix in enumerate([noise.unsqueeze(-1), *operands])})
    tensors: list[Any] = [noise.to(dtype).expand(*batch, n)]
    for part in passes:
        tensors += [part.x1.expand(*batch, *part.x1.shape[-2:]), part.weights, part.params]
    jobs = tuple([Job("packed", part.measure, 0.0, part.kinds, 0.0, dtype) for part in passes])
    return KernelSource(n, jobs, _backends.choose(x)), tensors


def warn_of_noise(x: Tensor, tensors: Sequence[Any]) -> None:
    """Takes the tensors of a kernel's source. A batch that the points or the kernel share is meant."""
    noise = tensors[0]
    if noise.ndim == 2 == x.ndim:
        of_kernel = [tensor for tensor in (*tensors[2::3], *tensors[3::3]) if tensor is not None]
        if all([tensor.ndim <= 2 for tensor in of_kernel]):  # noqa: C419
            warn_of_rows("noise", noise.shape[:-1], x.shape[-2])


def warn_of_rows(name: str, batch: Sequence[int], n: int) -> None:
    """For a diagonal that alone gives its matrix a batch. A tracer would have to assume the answer."""
    if len(batch) == 1 and not _modes.is_observed() and batch[0] == n > 1:
        warn(
            f"{name} has shape ({n}, 1) or ({n}, {n}), so it is read as a batch of {n} diagonals, with a result for "
            f"each. For one value a row, pass {name}.squeeze(-1) or {name}.diagonal(), of shape ({n},); if the batch "
            f"is meant, pass {name}[None]"
        )


def _as_noise(noise: ArrayLike, x: Tensor) -> Tensor:
    n = x.shape[-2]
    if isinstance(noise, (float, int)):
        return constant((as_parameter("noise", noise),), x)
    tensor = torch.atleast_1d(checked_beside("noise", noise, x))
    if tensor.shape[-1] != 1 and tensor.shape[-1] != n:
        raise ValueError(f"noise has shape {tuple(tensor.shape)}; it must be a scalar, (..., 1) or (..., {n})")
    return tensor
