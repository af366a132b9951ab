"""The named kernels. What they share, with their sums and products, is in `_kernels/algebra.py`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from pairkit._inputs.arguments import ArrayLike, as_integer, as_number
from pairkit._inputs.parameters import as_parameter
from pairkit._kernels.algebra import COMPOSERS, Kernel, KernelLike, prepared
from pairkit._kernels.summands import Summand
from pairkit._pairs import measures, terms

__all__ = [
    "RBF",
    "Energy",
    "Kernel",
    "KernelLike",
    "Laplacian",
    "Matern",
    "Periodic",
    "Polynomial",
    "RationalQuadratic",
    "made",
    "prepared",
]

_HIGHEST_DEGREE = 1024
_EXPONENTIAL = terms.Exponential()


class RBF(Kernel):
    """The Gaussian kernel, also called the squared exponential.

    Give a `lengthscale` or a `gamma`. With neither, the lengthscale is 1.

    Formula:
        ```text
        k(x, y) = exp(−‖(x − y) / lengthscale‖₂² / 2)
        k(x, y) = exp(−gamma ‖x − y‖₂²)
        ```

    Args:
        lengthscale: Finite and above 0. A scalar, `(d,)` for one per feature, or `(..., 1, d or 1)` for a batch.
        gamma: The same as 1 / (2 lengthscale²). Finite and above 0; a scalar or `(..., 1, 1)`.

    Raises:
        ValueError: If both are given, or if one has another shape or is out of range.

    Examples:
        >>> pk.RBF(gamma=1.0)(torch.zeros(1, 1), torch.ones(1, 1))
        tensor([[0.3679]])
    """

    _family = "RBF"

    def __init__(self, lengthscale: ArrayLike | None = None, *, gamma: ArrayLike | None = None) -> None:
        if gamma is None:
            lengthscale = as_parameter("lengthscale", 1.0 if lengthscale is None else lengthscale)
        elif lengthscale is None:
            gamma = as_parameter("gamma", gamma)
        else:
            raise ValueError("lengthscale and gamma were both given; give one, as gamma = 1 / (2 lengthscale²)")
        summand = Summand(measures.Squared, _EXPONENTIAL, 0.5 if gamma is None else 1.0, lengthscale, gamma)
        self._define((("lengthscale", lengthscale), ("gamma", gamma)), summand)


class Matern(Kernel):
    """The Matérn kernel, whose smoothness rises with `nu`.

    Formula:
        ```text
        s = √(2 nu) ‖(x − y) / lengthscale‖₂

        nu = 0.5:      k = exp(−s)
        nu = 1.5:      k = (1 + s) exp(−s)
        nu = 2.5:      k = (1 + s + s² / 3) exp(−s)
        nu = p + 0.5:  k = exp(−s) · p! / (2p)! · Σ_i (p + i)! / (i! (p − i)!) · (2s)^(p − i),  for i from 0 to p
        ```

    Args:
        lengthscale: Finite and above 0. A scalar, `(d,)` for one per feature, or `(..., 1, d or 1)` for a batch.
        nu: A Python number: one of 0.5, 1.5, ..., 20.5, or inf for the `RBF` kernel.

    Raises:
        ValueError: If `nu` is none of those, or if `lengthscale` has another shape or is out of range.

    Examples:
        >>> pk.Matern(nu=3.5)(torch.zeros(1, 1), torch.ones(1, 1))
        tensor([[0.5449]])
    """

    _family = "Matern"

    def __init__(self, lengthscale: ArrayLike = 1.0, *, nu: float = 2.5) -> None:
        lengthscale, nu = as_parameter("lengthscale", lengthscale), as_number("nu", nu)
        if nu == math.inf:
            summand = Summand(measures.Squared, _EXPONENTIAL, 0.5, lengthscale)
        elif 0 < nu < terms.HIGHEST_MATERN_ORDER + 1 and int(nu) + 0.5 == nu:
            summand = Summand(measures.Squared, terms.Matern(int(nu)), 2 * nu, lengthscale)
        else:
            raise ValueError(f"nu is {nu}; it must be one of 0.5, 1.5, ..., 20.5, or inf")
        self._define((("lengthscale", lengthscale), ("nu", nu)), summand)


class RationalQuadratic(Kernel):
    """The rational quadratic kernel: a mixture of `RBF` kernels of many lengthscales, with a heavy tail.

    Formula:
        ```text
        k(x, y) = (1 + ‖(x − y) / lengthscale‖₂² / (2 alpha))^−alpha
        ```

    Args:
        lengthscale: Finite and above 0. A scalar, `(d,)` for one per feature, or `(..., 1, d or 1)` for a batch.
        alpha: The larger it is, the closer the kernel is to `RBF`. Finite and above 0; a scalar or `(..., 1, 1)`.

    Raises:
        ValueError: If a parameter has another shape, or is out of range.

    Examples:
        >>> pk.RationalQuadratic()(torch.zeros(1, 2), torch.ones(1, 2))
        tensor([[0.5000]])
    """

    _family = "RationalQuadratic"

    def __init__(self, lengthscale: ArrayLike = 1.0, *, alpha: ArrayLike = 1.0) -> None:
        lengthscale, alpha = as_parameter("lengthscale", lengthscale), as_parameter("alpha", alpha)
        summand = Summand(measures.Squared, terms.RationalQuadratic(), 0.5, lengthscale, None, ("alpha", alpha))
        self._define((("lengthscale", lengthscale), ("alpha", alpha)), summand)


class Laplacian(Kernel):
    """The exponential of the city-block distance. For that of the Euclidean distance, use `Matern(nu=0.5)`.

    Formula:
        ```text
        k(x, y) = exp(−‖(x − y) / lengthscale‖₁)
        ```

    Args:
        lengthscale: Finite and above 0. A scalar, `(d,)` for one per feature, or `(..., 1, d or 1)` for a batch.

    Raises:
        ValueError: If `lengthscale` has another shape, or is out of range.

    Examples:
        >>> pk.Laplacian(2.0)(torch.zeros(1, 2), torch.ones(1, 2))
        tensor([[0.3679]])
    """

    _family = "Laplacian"

    def __init__(self, lengthscale: ArrayLike = 1.0) -> None:
        lengthscale = as_parameter("lengthscale", lengthscale)
        summand = Summand(measures.Cityblock, _EXPONENTIAL, 1.0, lengthscale)
        self._define((("lengthscale", lengthscale),), summand)


class Periodic(Kernel):
    """A kernel that repeats along each feature, with the given period.

    Formula:
        ```text
        k(x, y) = exp(−2 Σ_f sin²(π (x[f] − y[f]) / period[f]) / lengthscale[f]²)
        ```

    Args:
        lengthscale: Finite and above 0. A scalar, `(d,)` for one per feature, or `(..., 1, d or 1)` for a batch.
        period: In the units of the points. It has the same range and shapes as `lengthscale`.

    Raises:
        ValueError: If a parameter has another shape, or is out of range.

    Examples:
        >>> pk.Periodic(period=7.0)(torch.zeros(1, 1), torch.tensor([[3.5], [7e6]]))
        tensor([[0.1353, 1.0000]])
    """

    _family = "Periodic"

    def __init__(self, lengthscale: ArrayLike = 1.0, *, period: ArrayLike = 1.0) -> None:
        lengthscale, period = as_parameter("lengthscale", lengthscale), as_parameter("period", period)
        summand = Summand(measures.Squared, _EXPONENTIAL, 0.5, lengthscale, period=period)
        self._define((("lengthscale", lengthscale), ("period", period)), summand)


class Polynomial(Kernel):
    """A power of the dot product. `Polynomial(1, gamma=1.0, coef0=0.0)` is the linear kernel.

    Formula:
        ```text
        k(x, y) = (gamma x·y + coef0)^degree
        ```

    Args:
        degree: A whole number from 1 to 1024.
        gamma: Finite and above 0; a scalar or `(..., 1, 1)`. None means 1 / d, for points with d features.
        coef0: Finite and not negative; a scalar or `(..., 1, 1)`.

    Raises:
        ValueError: If a parameter has another shape, or is out of range.
        TypeError: If `degree` is not a whole number.

    Examples:
        >>> pk.Polynomial()(torch.ones(1, 4))
        tensor([[8.]])
    """

    _family = "Polynomial"

    def __init__(self, degree: int = 3, *, gamma: ArrayLike | None = None, coef0: ArrayLike = 1.0) -> None:
        whole = isinstance(degree, numbers.Real) and degree % 1 == 0
        degree = int(degree) if whole else as_integer("degree", degree)
        if not 1 <= degree <= _HIGHEST_DEGREE:
            raise ValueError(f"degree is {degree}; it must be an integer from 1 to {_HIGHEST_DEGREE}")
        gamma, coef0 = None if gamma is None else as_parameter("gamma", gamma), as_parameter("coef0", coef0)
        summand = Summand(measures.Dot, terms.Power(degree), 1.0, None, gamma, ("coef0", coef0), gamma is None)
        self._define((("degree", degree), ("gamma", gamma), ("coef0", coef0)), summand)


class Energy(Kernel):
    """The negative Euclidean distance, which needs no lengthscale.

    With it, `mmd2` is the energy distance, and `hsic(normalize=True)` is the squared distance correlation.

    Formula:
        ```text
        k(x, y) = −‖x − y‖₂
        ```

    Notes:
        - A product of kernels with an `Energy` factor is not positive definite in any sense. So it is not a
          covariance, and its MMD is not a distance.

    Examples:
        >>> pk.Energy()(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
        tensor([[-5.]])
    """

    _family = "Energy"

    def __init__(self) -> None:
        self._define((), Summand(measures.Euclidean, terms.Negated()))


# A pickle of a Learnable holds these names.
_FAMILIES: dict[str, type[Kernel]] = {
    family._family: family for family in (RBF, Matern, RationalQuadratic, Laplacian, Periodic, Polynomial, Energy)
}


def made(kind: str, arguments: dict[str, Any], parts: Sequence[Kernel]) -> Kernel:
    """The inverse of `described`."""
    if kind in _FAMILIES:
        return _FAMILIES[kind](**arguments)
    return COMPOSERS[kind](*arguments.values(), *parts)


# `torch.load` trusts a class by its full name, so that must be the name in the files.
Kernel.__module__ = __name__


class _Sum(Kernel):
    """Released pickles name this class and the next. Both load as a plain Kernel."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "__class__", Kernel)


class _Scaled(_Sum):
    pass
