"""The Hilbert-Schmidt independence criterion, and with it CKA and distance correlation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes, onnx
from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike, device_of
from pairkit._inputs.extents import check_storage
from pairkit._inputs.points import as_points, as_sample, common_batch
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.arithmetic import corrected
from pairkit.kernels import RBF, KernelLike, prepared
from pairkit.statistics._alignment import Settings, inner_products
from pairkit.statistics._centred import Centred, centred
from pairkit.statistics._median import median_kernel

# Roundings of its offsets that can be left in a matrix which is 0 once it is centred.
_NOISE = 4
# Where centring leaves less than this share of a matrix, float32 has lost half its digits.
_FAINT = 2.0**-12
# Between these squared norms, products of entries and the factors of their gradients stay in float32's range.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-80, 2.0**100
# Matrices of up to this size are kept from forward to backward.
_KEPT_BYTES = 2**24


@onnx.translated
def hsic(
    x: ArrayLike,
    y: ArrayLike,
    x_kernel: KernelLike | None = None,
    y_kernel: KernelLike | None = None,
    *,
    unbiased: bool = False,
    normalize: bool = False,
) -> Tensor:
    """The Hilbert-Schmidt independence criterion (HSIC): how strongly two paired samples depend on each other.

    With `normalize` it is centred kernel alignment (CKA). With `Energy` kernels too, it is the squared distance
    correlation.

    Formula:
        ```text
        K = x_kernel(x) and L = y_kernel(y). K₀ and L₀ are the same, with diagonals of 0.
        H = I − 11ᵀ / n, which subtracts the mean.

        biased:     tr(K H L H) / n²
        unbiased:   (tr(K₀ L₀) + ΣK₀ · ΣL₀ / ((n − 1)(n − 2)) − 2 Σ(K₀ L₀) / (n − 2)) / (n (n − 3))
        normalize:  hsic(x, y) / √(hsic(x, x) · hsic(y, y))

        Σ adds up all the entries of a matrix.
        ```

    Args:
        x: A sample: `(..., n, d)`, or `(n,)` for n scalars.
        y: The sample that is paired with it row by row: `(..., n, e)` or `(n,)`.
        x_kernel: Any kernel. None means `RBF(median_distance(x))`, with no gradient through the median.
        y_kernel: The same for `y`.
        unbiased: Whether to leave out the pairs of a row with itself. It needs at least 4 rows.
        normalize: Whether to divide by each sample's dependence on itself, so that the result is at most 1.

    Returns:
        The statistic, `(...)`. The points and the kernels' tensors get gradients.

    Raises:
        TypeError: If a kernel is not a pairkit kernel.
        ValueError: If the samples have different numbers of rows, or too few; their batch dimensions do not broadcast;
            or a kernel parameter is out of range.

    Notes:
        - The biased statistic is never negative, unless a kernel is a product with an `Energy` factor. The unbiased
          one may be.
        - A constant sample gives 0, with `normalize` too.

    Examples:
        >>> x = torch.linspace(-1, 1, 101)
        >>> pk.hsic(x, x**2, pk.Energy(), pk.Energy(), normalize=True).sqrt()
        tensor(0.4915)
    """
    settings = Settings(_backends.forced(), bool(unbiased), bool(normalize))
    x, y, dtype = paired(x, y, 4 if unbiased else 1)
    kernels, n = [kernel_for("x", x_kernel, x), kernel_for("y", y_kernel, y)], x.shape[-2]
    sides, (value, *squares) = aligned(kernels, (x, y), dtype, settings, _KEPT_BYTES)
    if normalize:
        # A NaN goes round the quotient, whose backward would turn a gradient of 0 into NaN.
        noise, is_finite = _NOISE * torch.finfo(sides[0].offsets.dtype).eps, (squares[0] + squares[1]).isfinite()
        is_plain = is_finite & ~(_is_flat(sides[0], squares[0], noise) | _is_flat(sides[1], squares[1], noise))
        first, second = [torch.where(is_plain, square, 1).rsqrt() for square in squares]
        value = torch.where(is_plain, torch.where(is_plain, value, 0) * first * second, 0 * value)
        value = torch.where(is_finite, value, torch.nan)
    else:
        value = value / (n * (n - 3) if unbiased else n * n)
    # Only rounding takes it out of its range, which is no reason to lose the gradient.
    is_signed = unbiased or kernels[0].has_signed_mmd() or kernels[1].has_signed_mmd()
    return corrected(value, value.clamp(-torch.inf if is_signed else 0, 1 if normalize else torch.inf)).to(dtype)


def paired(x: ArrayLike, y: ArrayLike, fewest: int) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both as points, and the result's dtype."""
    device = device_of(x, y)
    x, y = as_sample("x", x, device), as_sample("y", y, device)
    (first, _, of_x), (second, _, of_y) = as_points(x, None, ("x", "")), as_points(y, None, ("y", ""))
    if x.device != y.device:
        raise ValueError(f"y is on {y.device}, but the other tensors are on {x.device}")
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(f"x has {first.shape[-2]} rows and y has {second.shape[-2]}; they must be paired, row by row")
    if first.shape[-2] < fewest:
        raise ValueError(f"x and y have {first.shape[-2]} rows; this statistic needs at least {fewest}")
    common_batch({"x": first, "y": second})
    check_storage(first, second)
    # As in torch, integers do not widen floats.
    floats = [own for given, own in ((x, of_x), (y, of_y)) if given.is_floating_point()] or [of_x]
    dtype = torch.promote_types(floats[0], floats[-1])
    return (first.double(), second.double(), dtype) if dtype is torch.float64 else (first, second, dtype)


def kernel_for(name: str, kernel: KernelLike | None, points: Tensor) -> PreparedKernel:
    if kernel is None:
        # Equal rows give 0 at any lengthscale.
        return median_kernel(points, checks=False) if points.shape[-2] > 1 else prepared(RBF())
    return prepared(kernel, f"{name}_kernel")


def aligned(
    kernels: Sequence[PreparedKernel],
    samples: Sequence[Tensor],
    dtype: torch.dtype,
    settings: Settings,
    kept_bytes: int,
) -> tuple[list[Centred], Sequence[Tensor]]:
    """Both centred matrices and their `inner_products`. In float64, if their norms show that float32 will not do."""
    computed = torch.promote_types(dtype, torch.float32)
    sides = [
        centred(kernel, points, computed, settings.unbiased, kept_bytes)
        for kernel, points in zip(kernels, samples, strict=True)
    ]
    common_batch({"x and its kernel": sides[0].offsets, "y and its kernel": sides[1].offsets})
    products = inner_products(sides[0], sides[1], settings).unbind(-1)
    if settings.with_norms and computed is torch.float32 and any(map(_needs_float64, sides, products[1:])):
        return aligned(kernels, [points.double() for points in samples], torch.float64, settings, kept_bytes)
    return sides, products


def _needs_float64(side: Centred, squares: Tensor) -> bool:
    if not modes.is_readable(squares) or widest(squares) is not torch.float64:
        return False
    is_in_range = (squares > _LEAST_SQUARES) & (squares < _MOST_SQUARES)
    return not (is_in_range & ~_is_flat(side, squares, _FAINT)).all()


def _is_flat(side: Centred, squares: Tensor, share: float) -> Tensor:
    """Whether centring has left no more than this share of the matrix."""
    offsets = share * side.offsets.to(squares.dtype)
    return squares <= 4 * offsets.shape[-2] * offsets.square().sum((-2, -1))
