"""Distances and similarities between corresponding rows."""

import math

import torch
from torch import Tensor

from pairkit._engine.entry import Outline, enter, recipe
from pairkit._engine.request import run
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number
from pairkit._inputs.dtypes import as_floats
from pairkit._inputs.extents import check_extent
from pairkit._inputs.points import with_a_feature
from pairkit._metrics.catalogue import find_norm
from pairkit._pairs.measures import Cityblock, Measure, Similarity
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import Rowwise
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.shapes import broadcast


def pairwise_distance(x1: ArrayLike, x2: ArrayLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The distance from each row of `x1` to the corresponding row of `x2`.

    It takes every real-valued call of `torch.nn.functional.pairwise_distance`. The inputs broadcast, without being
    expanded in memory.

    Formula:
        ```text
        out = (Σ_f |x1[..., f] − x2[..., f] + eps|^p)^(1/p)
        ```

        p = 0 counts the terms that are not 0, p = inf takes the largest, and p = −inf the least.

    Args:
        x1: Points, `(..., d)`.
        x2: Points whose shape broadcasts with that of `x1`.
        p: The order of the norm. As in torch, it may be negative.
        eps: A finite number that is added to each difference.
        keepdim: Whether to keep the last dimension, with size 1.

    Returns:
        The distances, `(...)`, or `(..., 1)` with `keepdim`.

    Raises:
        ValueError: If the shapes do not broadcast, `p` is NaN, `eps` is not finite, or `p` is negative and the points
            have no features.
        TypeError: If `x2` is `None`, or `p` or `eps` is not a number.

    Notes:
        - With torch's default `eps`, equal rows are not at distance 0. Pass `eps=0` for the true distance: its
          gradient at equal rows is 0, not NaN.
        - Other derivatives that do not exist are 0 too, and ties at p = inf share the gradient, as in `cdist`.

    Examples:
        >>> pk.pairwise_distance(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2), eps=0)
        tensor([5., 1.])
    """
    if (result := enter(_distances, x1, x2, p, eps, keepdim)) is not None:
        return result
    p = as_number("p", p)
    measure, eps = find_norm(p), _as_shift(eps)
    x1, x2, dtype, rank = _aligned(x1, x2)
    if p < 0 and x1.shape[-1] * x2.shape[-1] == 0:
        raise ValueError(f"p is {p}, and the points have no features; p below 0 needs at least one")
    result = _row_by_row(x1, x2, eps, measure, dtype)
    return result.squeeze(-1) if keepdim and rank else result.squeeze(-2, -1)


def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between corresponding vectors of `x1` and `x2`.

    It takes every real-valued call of `torch.nn.functional.cosine_similarity`. The inputs broadcast, without being
    expanded in memory.

    Formula:
        ```text
        out = x1·x2 / (max(‖x1‖, eps) max(‖x2‖, eps))   along dim
        ```

    Args:
        x1: Vectors, which lie along `dim`.
        x2: Vectors whose shape broadcasts with that of `x1`.
        dim: The dimension of the broadcast shape that holds the features. As in torch, the default is 1, not the last.
        eps: The least value that a norm is given, finite and not negative.

    Returns:
        The cosines, between −1 and 1, in the broadcast shape without `dim`.

    Raises:
        ValueError: If the shapes do not broadcast, `dim` is out of range, or `eps` is negative or not finite.
        TypeError: If `x2` is `None`, `dim` is not an integer, or `eps` is not a number.

    Notes:
        - A zero vector gives 0, or NaN if `eps` is 0.
        - For a vector shorter than `eps`, the gradient is that of the formula. Torch's differs there.

    Examples:
        >>> pk.cosine_similarity(torch.tensor([[3.0, 4.0]]), torch.tensor([[3e20, 4e20], [-4.0, 3.0]]))
        tensor([1., 0.])
    """
    if (result := enter(_similarities, x1, x2, dim, eps)) is not None:
        return result
    dim, eps = as_integer("dim", dim), _as_floor(eps)
    x1, x2, dtype, _ = _aligned(x1, x2)
    if not -x1.ndim <= dim < x1.ndim:
        raise ValueError(f"dim is {dim}; for these inputs it must be between {-x1.ndim} and {x1.ndim - 1}")
    if dim % x1.ndim != x1.ndim - 1:
        x1, x2 = x1.movedim(dim, -1), x2.movedim(dim, -1)
    return _row_by_row(x1, x2, 0.0, Similarity(eps), dtype).squeeze(-2, -1)


@recipe
def _distances(p: float, eps: float, keepdim: bool) -> Outline:
    measure = find_norm(as_number("p", p))
    return Outline(Rowwise(_as_shift(eps)), measure, None, DENSE, dropped=1 if keepdim else 2, single_rows=True)


@recipe
def _similarities(dim: int, eps: float) -> Outline | None:
    measure, dim = Similarity(_as_floor(eps)), as_integer("dim", dim)
    return Outline(Rowwise(), measure, None, DENSE, dropped=2, single_rows=True, axis=dim) if -1 <= dim < 64 else None


def _as_shift(eps: float) -> float:
    eps = as_number("eps", eps)
    if not -math.inf < eps < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite")
    return eps


def _as_floor(eps: float) -> float:
    eps = as_number("eps", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite and not negative")
    return eps


def _aligned(x1: ArrayLike, x2: ArrayLike) -> tuple[Tensor, Tensor, torch.dtype, int]:
    """Both with the same number of dimensions, at least 1; the result's dtype; and their broadcast rank."""
    first, second, dtype = as_floats(x1, x2)
    if second is None:
        raise TypeError("x2 is None; it must be a tensor, a NumPy array or nested lists")
    if first.shape != second.shape and broadcast([first.shape, second.shape]) is None:
        raise ValueError(f"x1 has shape {tuple(first.shape)} and x2 has {tuple(second.shape)}; they must broadcast")
    rank = max(first.ndim, second.ndim)
    if first.ndim != second.ndim or not rank:
        first, second = (x[(None,) * (max(rank, 1) - x.ndim)] for x in (first, second))
    return first, second, dtype, rank


def _row_by_row(x1: Tensor, x2: Tensor, shift: float, measure: Measure, dtype: torch.dtype) -> Tensor:
    width, other = x1.shape[-1], x2.shape[-1]
    if width != other:
        width = other if width == 1 else width
        x1, x2 = (x.expand(*x.shape[:-1], width) for x in (x1, x2))
    if width == 0:
        # There is no difference to shift, and no norm to divide by.
        x1, x2 = with_a_feature(x1), with_a_feature(x2)
        shift, measure = 0.0, Cityblock()
    x1, x2 = x1.unsqueeze(-2), x2.unsqueeze(-2)
    check_extent(x1, x2)
    return run(Operation(Points(x1), Points(x2), Rowwise(shift), measure, None, DENSE, dtype))
