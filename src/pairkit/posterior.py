"""A Gaussian process, conditioned on its observations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import float64_device
from pairkit._dispatch.sizes import for_device
from pairkit._engine.products import dot_products
from pairkit._gp.pieces import as_more_rows, in_pieces
from pairkit._gp.roots import root_of
from pairkit._inputs.arguments import ArrayLike, as_integer
from pairkit._inputs.points import as_points, common_batch
from pairkit._kernels.prepared import PreparedKernel, prepare
from pairkit._kernels.summands import Summands, holding, restored, stored, tensors_of
from pairkit._pairs.masking import nan_unless
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE
from pairkit.kernels import KernelLike, prepared
from pairkit.packed import _layout, _operations
from pairkit.packed._batches import by_columns
from pairkit.packed._likelihood import observed
from pairkit.sampling._checks import check_generator

# Of the covariances between the observations and a piece of the new points. A piece holds two such blocks.
_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = 2**23, 2**27


def gp_posterior(x: ArrayLike, y: ArrayLike, kernel: KernelLike, noise: ArrayLike) -> "GPPosterior":
    """Conditions a Gaussian process of mean 0 on observations, so that it can predict at new points.

    This factorises the covariance once. All the tensors and the kernel's parameters can have gradients, through any
    method of the result.

    Formula:
        ```text
        A         = kernel(x) + noise·I
        mean(s)   = kernel(s, x) A⁻¹ y
        cov(s, t) = kernel(s, t) − kernel(s, x) A⁻¹ kernel(x, t)
        ```

    Args:
        x: The observed points, `(..., n, d)`. They set the dtype of every result.
        y: The observed values, `(..., n)`.
        kernel: The covariance of the process.
        noise: The variance of the noise: a scalar, `(..., 1)`, or `(..., n)` for one variance a row.

    Returns:
        The posterior, a [`GPPosterior`][pairkit.GPPosterior].

    Raises:
        torch.linalg.LinAlgError: If A is not positive definite, or `x` holds NaN. No jitter is added: add noise, or use
            float64 points.
        ValueError: If the shapes do not fit together, or `noise` is negative or not finite.
        TypeError: If `kernel` is not a pairkit kernel.

    Warns:
        UserWarning: If `noise` is `(n, 1)` or `(n, n)`, as in [`gp_log_likelihood`][pairkit.gp_log_likelihood].

    Notes:
        - The posterior keeps the values that its arguments had. Make a new one after each step of an optimiser.
        - If the kernel or the observations need gradients, the first backward frees the posterior's graph. To optimise
          new points over many steps, make the posterior under `torch.no_grad()`.
        - If several `y` in a batch share one matrix A, it is factorised once.

    Examples:
        >>> posterior = pk.gp_posterior(torch.tensor([[0.0], [1.0]]), torch.tensor([0.5, -0.5]), pk.RBF(), 0.1)
        >>> mean, variance = posterior.predict(torch.tensor([[0.0], [9.0]]))
        >>> variance
        tensor([0.0869, 1.0000])
    """
    x, y, source, dtype = observed(x, y, kernel, noise)
    data, n = source.build(), source.n
    posterior = object.__new__(GPPosterior)
    posterior._factor = factor = _operations.factorised(n, data, modes.is_eager(data))
    posterior._x, posterior._y, posterior._dtype = x.clone(), y.to(factor.dtype, copy=True), dtype
    posterior._weights = posterior._applied("solve", factor, posterior._y.unsqueeze(-1), "y")
    posterior._summands = _copied(prepared(kernel).summands)
    return posterior


def _copied(summands: Summands) -> Summands:
    return holding(summands, [tensor.clone() for tensor in tensors_of(summands)])


class GPPosterior:
    """A Gaussian process that is conditioned on observations. [`gp_posterior`][pairkit.gp_posterior] makes one.

    Results have the dtype that the observed points set. A posterior can be pickled, which drops its autograd graph.

    Formula:
        The methods' formulas use the observations `x` and `y`, and their covariance:
        ```text
        A = kernel(x) + noise·I
        ```

    Raises:
        TypeError: If the class is called directly. It is public for type annotations and for `torch.load`.

    Examples:
        >>> pk.gp_posterior(torch.zeros(3, 2), torch.zeros(3), pk.RBF(), 0.1)
        GPPosterior(shape=(3,), dtype=torch.float32)
    """

    _x: Tensor
    _y: Tensor
    _factor: Tensor  # of A = K + noise·I
    _weights: Tensor  # A⁻¹ y, (..., n, 1)
    _summands: Summands
    _dtype: torch.dtype

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("GPPosterior is for annotations; gp_posterior makes one")

    def predict(self, new: ArrayLike) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the underlying function at new points.

        The points are taken in blocks, so memory does not grow with n × m.

        Formula:
            ```text
            c           = kernel(x, new[j])
            mean[j]     = cᵀ A⁻¹ y
            variance[j] = max(0, kernel(new[j], new[j]) − cᵀ A⁻¹ c)
            ```

        Args:
            new: The points at which to predict, `(..., m, d)`.

        Returns:
            The mean and the variance, each `(..., m)`. The variance leaves out the noise: add that for the variance of
            a new observation.

        Raises:
            ValueError: If `new` does not have the width of `x`, or its batch does not broadcast with the posterior's.

        Notes:
            - A row of NaN in `new` gives NaN in its own place only, so sets of new points can be padded with NaN.

        Examples:
            >>> pk.gp_posterior(torch.zeros(1, 1), torch.tensor([1.5]), pk.RBF(), 1.0).predict(torch.zeros(1, 1))
            (tensor([0.7500]), tensor([0.5000]))
        """
        new, summands, factor = self._checked(new), self._summands, self._factor

        def moments(points: Tensor, x: Tensor, factor: Tensor, weights: Tensor, *parameters: Tensor) -> list[Tensor]:
            kernel = _prepared(holding(summands, parameters))
            cross = kernel.reduce(points, x, ALL, DENSE, factor.dtype)
            explained = self._applied("quadratic", factor, cross.mT).squeeze(-2)
            return [_mean(cross, weights), (kernel.diagonal(points, factor.dtype) - explained).clamp(min=0)]

        def of_rows(rows: Tensor) -> Sequence[Tensor]:
            batch = common_batch({"new": rows, "x": factor.unsqueeze(-1)})
            column = math.prod(batch) * self._x.shape[-2] * factor.itemsize
            step = max(for_device(factor, _BLOCK_BYTES, _DEVICE_BLOCK_BYTES) // max(column, 1), 1)
            return in_pieces(moments, rows, [self._x, factor, self._weights, *tensors_of(summands)], step)

        mean, variance = as_more_rows(of_rows, new, self._weights.ndim - 2)
        return self._result(mean), self._result(variance.expand_as(mean))

    def sample(self, new: ArrayLike, size: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        """Joint draws of the underlying function at new points.

        The draws are differentiable. No jitter is added, so equal points get equal values.

        Formula:
            ```text
            C      = kernel(x, new)
            out[s] ~ N(Cᵀ A⁻¹ y, kernel(new) − Cᵀ A⁻¹ C)
            ```

        Args:
            new: The points at which to draw, `(..., m, d)`.
            size: The number of draws.
            generator: The source of randomness, if not torch's default generator.

        Returns:
            The draws, `(size, ..., m)`, without noise.

        Raises:
            ValueError: If `new` does not fit, as in `predict`, or `size` is negative.
            TypeError: If `size` is not an integer, or `generator` is not a `torch.Generator`.
            torch.linalg.LinAlgError: If the covariance of the draws is clearly not positive semi-definite.

        Notes:
            - A row of NaN in `new` gives NaN in its own place only.
            - Draws usually come from the Cholesky factor of their covariance. They come from its eigenvectors instead
              if it is singular to within rounding, as for equal or crowded points, and always in compiled code.
              Eigenvalues that are mere rounding error are left out.
            - The two methods give the same distribution, but different draws for the same seed. With eigenvectors,
              gradients are right for expectations over the draws, but do not match finite differences of one draw.

        Examples:
            >>> posterior = pk.gp_posterior(torch.zeros(1, 1), torch.zeros(1), pk.RBF(), 0.1)
            >>> posterior.sample(torch.rand(5, 1), 3).shape
            torch.Size([3, 5])
        """
        new, size, factor = self._checked(new), as_integer("size", size), self._factor
        if size < 0:
            raise ValueError(f"size is {size}; it must not be negative")
        if generator is not None:
            check_generator(generator)
        kernel, wide = _prepared(self._summands), float64_device(factor)
        cross = kernel.reduce(new, self._x, ALL, DENSE, factor.dtype).mT
        mean = _mean(cross.mT, self._weights)
        prior = kernel.reduce(new, None, ALL, DENSE, factor.dtype)
        # A row of padding stands apart with a variance of 1, so that it spoils no other.
        valid = prior.diagonal(0, -2, -1).isfinite().unsqueeze(-2)
        cross = torch.where(valid, cross, 0)
        prior = torch.where(valid & valid.mT, prior, (~valid.squeeze(-2)).to(prior.dtype).diag_embed())
        parts = prior, cross, self._applied("solve", factor, cross)
        prior, cross, solved = [part.to(wide).double() for part in parts]
        explained = cross.mT @ solved
        root = root_of(prior - (explained + explained.mT) / 2, prior.diagonal(0, -2, -1), factor.dtype)
        device = factor.device if generator is None else generator.device
        normals = torch.randn(size, *mean.shape, 1, generator=generator, dtype=factor.dtype, device=device)
        deviations = by_columns(root.matmul, root.shape[:-2], "new", normals.to(wide).double()).squeeze(-1)
        return nan_unless(valid.squeeze(-2), mean + deviations.to(factor.dtype).to(factor.device)).to(self._dtype)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Predicts each observation from all the others, without fitting n models.

        Formula:
            ```text
            variance[i] = 1 / A⁻¹[i, i]
            mean[i]     = y[i] − (A⁻¹ y)[i] · variance[i]
            ```

        Returns:
            The mean and the variance, each `(..., n)`. Unlike in `predict`, the variance includes the noise.

        Examples:
            >>> pk.gp_posterior(torch.zeros(2, 1), torch.tensor([0.5, 1.5]), pk.RBF(), 1.0).leave_one_out()
            (tensor([0.7500, 0.2500]), tensor([1.5000, 1.5000]))
        """
        n = self._x.shape[-2]
        precision = _layout.diagonal(_operations.run("inverse", n, self._factor), n)
        mean = (self._y - self._weights.squeeze(-1) / precision).to(self._dtype)
        return mean, precision.reciprocal().to(self._dtype).expand_as(mean).contiguous()

    def _checked(self, new: ArrayLike) -> Tensor:
        new, _, _ = as_points(new, None, ("new", ""), self._x.device)
        as_points(new, self._x, ("new", "x"))
        common_batch({"new": new, "the posterior": self._weights})
        return new

    def _result(self, moment: Tensor) -> Tensor:
        return moment.to(self._dtype, copy=True, memory_format=torch.contiguous_format)

    def _applied(self, operation: str, factor: Tensor, b: Tensor, name: str = "new") -> Tensor:
        n = self._x.shape[-2]
        return by_columns(lambda part: _operations.run(operation, n, factor, part), factor.shape[:-1], name, b)

    def __getstate__(self) -> dict[str, Any]:
        """Names no private class, and holds no graph."""
        state = {name: value.detach() if isinstance(value, Tensor) else value for name, value in vars(self).items()}
        detached = [tensor.detach() for tensor in tensors_of(self._summands)]
        return state | {"_summands": stored(holding(self._summands, detached))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _summands=tuple([restored(*summand) for summand in state["_summands"]]))

    def __repr__(self) -> str:
        return f"GPPosterior(shape={tuple(self._weights.shape[:-1])}, dtype={self._dtype})"


def _prepared(summands: Summands) -> PreparedKernel:
    return PreparedKernel(summands) if modes.is_compiling() else prepare(summands)


def _mean(cross: Tensor, weights: Tensor) -> Tensor:
    """cross @ weights, as (..., m), with compensated sums that no setting makes less precise."""
    if cross.shape[-1] == 0:
        return (cross @ weights).squeeze(-1).to(cross.dtype)

    def product(columns: Tensor) -> Tensor:
        return dot_products(cross, columns.mT)

    return by_columns(product, cross.shape[:-2], "y", weights).squeeze(-1)
