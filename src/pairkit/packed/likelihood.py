"""The Gaussian log-likelihood, with its closed-form gradient, in one packed matrix of memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._arguments import ArrayLike, as_tensor, device_of
from pairkit._engine.points import as_points
from pairkit._engine.precision import full_precision
from pairkit.kernels import Kernel
from pairkit.packed import blocked, layout, operations, routines
from pairkit.packed.batches import by_columns
from pairkit.packed.sources import Gradients, Source, kernel_source, warn_of_noise


def gp_log_likelihood(x: ArrayLike, y: ArrayLike, kernel: Kernel, noise: ArrayLike) -> Tensor:
    """``log N(y | 0, kernel(x) + noise·I)`` as (...), not divided by n.

    ``x`` is (..., n, d) and ``y`` is (..., n). ``noise`` is a variance: a scalar, (..., 1) or (..., n). All of
    them and the kernel's parameters get gradients. Forward and backward together hold one packed matrix. If
    that is not positive definite, ``torch.linalg.LinAlgError`` is raised.

    >>> pk.gp_log_likelihood(torch.tensor([[0.0], [1.0]]), torch.tensor([0.5, -0.5]), pk.RBF(), 0.1)
    tensor(-2.2586)
    """
    x, _, dtype = as_points(x, None, ("x", ""), device_of(y, noise))
    y, n = as_tensor("y", y, x.device), x.shape[-2]
    if y.ndim == 0 or y.shape[-1] != n:
        raise ValueError(f"y has shape {tuple(y.shape)}; it must be (..., {n}), with one target for each row of x")
    source, tensors = kernel_source(x, kernel, noise, dtype)
    if y.ndim == 1:
        warn_of_noise(x, tensors)
    return log_density(source, tensors, y).to(dtype)


def log_density(source: Source, tensors: Sequence[Any], y: Tensor) -> Tensor:
    """log N(y | 0, A) for a source's matrix A."""

    def of_columns(columns: Tensor) -> Tensor:
        if _modes.is_eager(columns, *tensors):
            if source.n <= layout.PANEL:
                return _OnePanel.apply(columns, tensors[0], source.dense(tensors))
            return _InPlace.apply(source, columns, *tensors)
        factor = operations.run("cholesky", source.n, source.build(tensors))
        solved = operations.run("solve", source.n, factor, columns)
        return _density(columns, solved, operations.run("logdet", source.n, factor))

    return by_columns(of_columns, tensors[0].shape[:-1], "y", y.to(tensors[0].dtype).unsqueeze(-1))[..., 0, 0]


def _density(y: Tensor, solved: Tensor, logdet: Tensor) -> Tensor:
    return -0.5 * ((y * solved).sum(-2, keepdim=True) + (logdet[..., None, None] + y.shape[-2] * math.log(2 * math.pi)))


def _factor(source: Source, tensors: Sequence[Any]) -> Tensor:
    return routines.factorise(source.n, source.build(tensors))


class _InPlace(torch.autograd.Function):
    """One buffer holds the matrix, its factor, its inverse, and then its gradient (a aᵀ - A⁻¹) / 2, a = A⁻¹ y."""

    @staticmethod
    def forward(ctx: Any, source: Source, y: Tensor, *tensors: Any) -> Tensor:
        with full_precision(y):
            factor = _factor(source, tensors)
            solved = routines.solve(source.n, factor, y)
        ctx.source, ctx.solved = source, solved
        # Not a saved tensor, as backward overwrites it. A second backward, or a checkpointed one, rebuilds it.
        keep = any(ctx.needs_input_grad[2:]) and not _modes.saved_tensors_are_hooked()
        ctx.factor = factor if keep else None
        ctx.save_for_backward(y, *tensors)
        return _density(y, solved, routines.logdet(source.n, factor))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        source, n, needed = ctx.source, ctx.source.n, ctx.needs_input_grad[2:]
        y, *tensors = ctx.saved_tensors
        factor, solved, ctx.factor = ctx.factor, ctx.solved, None
        in_place = _modes.is_eager(upstream) and not torch.is_grad_enabled()
        with full_precision(y):
            if not in_place:
                factor = operations.run("cholesky", n, source.build(tensors))
                solved = operations.run("solve", n, factor, y)
            weighted, total = solved * upstream, upstream.sum((-2, -1))
            if not any(needed):
                return (None, -weighted, *[None] * len(tensors))
            if in_place:
                of_matrix = routines.invert(n, _factor(source, tensors) if factor is None else factor)
                routines.add_outer(n, of_matrix.mul_(-total.unsqueeze(-1)), weighted, solved)
                layout.scale_diagonal(of_matrix, n, 0.5)
            else:
                of_solved = operations.outer_gradient(n, weighted / 2, solved)
                of_matrix = of_solved - operations.logdet_gradient(n, factor, total / 2)
        return (None, -weighted, *source.pull_back(tensors, needed, of_matrix))


class _OnePanel(torch.autograd.Function):
    """The same closed form for a matrix no larger than one panel, where packing would take most of the time."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, noise: Tensor, matrix: Tensor) -> Tensor:
        ctx.factor = factor = blocked.dense_factor(matrix + noise.diag_embed())
        pivots = factor.diagonal(0, -2, -1)
        routines.check_pivots(pivots)
        ctx.solved = torch.cholesky_solve(y, factor)
        ctx.save_for_backward(y, noise, matrix)
        return _density(y, ctx.solved, 2 * pivots.log().sum(-1))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        factor, solved = ctx.factor, ctx.solved
        y, noise, matrix = ctx.saved_tensors
        with full_precision(y):
            if torch.is_grad_enabled():
                factor = torch.linalg.cholesky(matrix + noise.diag_embed())
                solved = torch.cholesky_solve(y, factor)
            weighted, total = solved * upstream, upstream.sum(-1, keepdim=True)
            of_matrix = (weighted @ solved.mT - total * torch.cholesky_inverse(factor)) / 2
        return -weighted, of_matrix.diagonal(0, -2, -1), of_matrix
