"""The Gaussian log-likelihood, with its closed-form gradient, in one packed matrix of memory."""

import math
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.precision import full_precision
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.points import as_points
from pairkit.kernels import KernelLike
from pairkit.packed import _blocked, _layout, _operations, _routines
from pairkit.packed._batches import by_columns
from pairkit.packed._sources import Gradients, Source, kernel_source, warn_of_noise


def gp_log_likelihood(x: ArrayLike, y: ArrayLike, kernel: KernelLike, noise: ArrayLike) -> Tensor:
    """The log marginal likelihood of a Gaussian process of mean 0, to maximise when fitting its kernel and noise.

    The value is not divided by n. All the tensors and the kernel's parameters can have gradients, which are computed
    in closed form.

    Formula:
        ```text
        A   = kernel(x) + noise·I
        out = log N(y | 0, A) = −(yᵀ A⁻¹ y + log det A + n log 2π) / 2
        ```

    Args:
        x: The observed points, `(..., n, d)`. They set the result's dtype.
        y: The observed values, `(..., n)`.
        kernel: The covariance of the process.
        noise: The variance of the noise: a scalar, `(..., 1)`, or `(..., n)` for one variance a row.

    Returns:
        The log-likelihood, with the shape of the batch, `(...)`.

    Raises:
        torch.linalg.LinAlgError: If A is not positive definite, or `x` holds NaN. No jitter is added: add noise, or use
            float64 points.
        ValueError: If the shapes do not fit together, or `noise` is negative or not finite.
        TypeError: If `kernel` is not a pairkit kernel.

    Warns:
        UserWarning: If `noise` is `(n, 1)` or `(n, n)` and no other argument has a batch. Those shapes mean a batch of
            n models, and not one variance a row. If the batch is meant, pass `noise[None]`.

    Notes:
        - If several `y` in a batch share one matrix A, it is factorised once.
        - Half types are computed in float32, and `y` is cast to the dtype in which A is computed.

    Examples:
        >>> pk.gp_log_likelihood(torch.tensor([[0.0], [1.0]]), torch.tensor([0.5, -0.5]), pk.RBF(), 0.1)
        tensor(-2.2586)
    """
    _, y, source, dtype = observed(x, y, kernel, noise)
    return log_density(source, y).to(dtype)


def observed(
    x: ArrayLike, y: ArrayLike, kernel: KernelLike, noise: ArrayLike
) -> tuple[Tensor, Tensor, Source, torch.dtype]:
    """The checked points and targets of a Gaussian process, their covariance, and the results' dtype."""
    x, _, dtype = as_points(x, None, ("x", ""), device_of(y, noise))
    y, n = as_tensor("y", y, x.device), x.shape[-2]
    if y.ndim == 0 or y.shape[-1] != n:
        raise ValueError(f"y has shape {tuple(y.shape)}; it must be (..., {n}), with one target for each row of x")
    source = kernel_source(x, kernel, noise, dtype)
    if y.ndim == 1:
        warn_of_noise(x, source)
    return x, y, source, dtype


def log_density(source: Source, y: Tensor) -> Tensor:
    """log N(y | 0, A) for a source's matrix A."""
    tensors = source.tensors()

    def of_columns(columns: Tensor) -> Tensor:
        if modes.is_eager(columns, *tensors):
            if source.n <= _layout.panel_width(source.noise, source.n):
                return _OnePanel.apply(columns, source.noise, source.dense())
            return _InPlace.apply(source, columns, *tensors)
        factor = _operations.run("cholesky", source.n, source.build())
        solved = _operations.run("solve", source.n, factor, columns)
        return _density(columns, solved, _operations.run("logdet", source.n, factor))

    return by_columns(of_columns, source.noise.shape[:-1], "y", y.to(source.noise.dtype).unsqueeze(-1))[..., 0, 0]


def _density(y: Tensor, solved: Tensor, logdet: Tensor) -> Tensor:
    return -0.5 * ((y * solved).sum(-2, keepdim=True) + (logdet[..., None, None] + y.shape[-2] * math.log(2 * math.pi)))


def _factor(source: Source) -> Tensor:
    return _routines.factorise(source.n, source.build())


class _InPlace(torch.autograd.Function):
    """One buffer holds the matrix, its factor, its inverse, and then its gradient (a aᵀ - A⁻¹) / 2, a = A⁻¹ y."""

    @staticmethod
    def forward(ctx: Any, source: Source, y: Tensor, *tensors: Any) -> Tensor:
        with full_precision(y):
            factor = _factor(source)
            solved = _routines.solve(source.n, factor, y)
        ctx.outline, ctx.solved = source.outline(), solved
        # Not a saved tensor, as backward overwrites it. A second backward, or a checkpointed one, rebuilds it.
        keep = any(ctx.needs_input_grad[2:]) and not modes.saved_tensors_are_hooked()
        ctx.factor = factor if keep else None
        ctx.save_for_backward(y, *tensors)
        return _density(y, solved, _routines.logdet(source.n, factor))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        y, *tensors = ctx.saved_tensors
        source = ctx.outline(tensors)
        n, needed = source.n, ctx.needs_input_grad[2:]
        factor, solved, ctx.factor = ctx.factor, ctx.solved, None
        in_place = modes.is_eager(upstream) and not torch.is_grad_enabled()
        with full_precision(y):
            if not in_place:
                factor = _operations.run("cholesky", n, source.build())
                solved = _operations.run("solve", n, factor, y)
            weighted, total = solved * upstream, upstream.sum((-2, -1))
            if not any(needed):
                return (None, -weighted, *[None] * len(tensors))
            if in_place:
                of_matrix = _routines.invert(n, _factor(source) if factor is None else factor)
                _routines.add_outer(n, of_matrix.mul_(-total.unsqueeze(-1)), weighted, solved)
                _layout.scale_diagonal(of_matrix, n, 0.5)
            else:
                of_solved = _operations.outer_gradient(n, weighted / 2, solved)
                of_matrix = of_solved - _operations.logdet_gradient(n, factor, total / 2)
        return (None, -weighted, *source.pull_back(needed, of_matrix))


class _OnePanel(torch.autograd.Function):
    """The same closed form for a matrix no larger than one panel, where packing would take most of the time."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, noise: Tensor, matrix: Tensor) -> Tensor:
        with full_precision(y):
            ctx.factor = factor = _blocked.dense_factor(matrix + noise.diag_embed())
            pivots = factor.diagonal(0, -2, -1)
            _routines.check_pivots(pivots)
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
