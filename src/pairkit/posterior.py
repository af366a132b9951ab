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
    """Conditions a Gaussian process of mean 0 on ``y`` (..., n), observed at ``x`` (..., n, d).

    ``noise`` is a variance: a scalar, (..., 1) or (..., n). The result holds the packed factor of
    ``kernel(x) + noise·I``, and the arguments' present values, which later edits do not change. All of them get
    gradients. If the matrix is not positive definite, ``torch.linalg.LinAlgError`` is raised.

    >>> posterior = pk.gp_posterior(torch.tensor([[0.0], [1.0]]), torch.tensor([0.5, -0.5]), pk.RBF(), 0.1)
    >>> posterior.predict(torch.tensor([[0.0], [9.0]]))[1]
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
    """What :func:`gp_posterior` returns. Its results have the dtype that the observed points set.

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
        """The mean and the variance of the latent function at ``new`` (..., m, d), each (..., m).

        The variance is never negative, and does not include the noise. The points are taken in pieces, so memory
        does not grow with n × m.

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
        """Joint draws of the latent function at ``new`` (..., m, d), as (size, ..., m).

        It holds their m × m covariance in float64, and adds no jitter, so equal points get equal values. The draws
        are differentiable.

        >>> pk.gp_posterior(torch.zeros(1, 1), torch.zeros(1), pk.RBF(), 0.1).sample(torch.rand(5, 1), 3).shape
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
        """The mean and the variance of each observation given the others, each (..., n).

        The variance includes that observation's noise. It takes one more packed matrix.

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
