"""Kernels: immutable descriptions that can be called, scaled and added."""

import math
import numbers
from typing import Any

from torch import Tensor

from pairkit._dispatch.modes import is_compiling
from pairkit._engine.entry import Outline, enter, recipe
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number
from pairkit._inputs.parameters import as_parameter
from pairkit._inputs.points import as_points
from pairkit._kernels.prepared import PreparedKernel, prepare
from pairkit._kernels.summands import Summand, restored
from pairkit._pairs import measures, terms
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

_HIGHEST_DEGREE = 1024
_EXPONENTIAL = terms.Exponential()


class Kernel:
    """Any kernel: one of the six below, ``scale * kernel``, or a sum of kernels.

    A parameter is a number or a tensor. Tensors are held by reference and get gradients. A scale is a scalar
    or (..., 1, 1), and not negative.

    >>> kernel = 2 * pk.RBF() + pk.Laplacian()
    >>> kernel(torch.zeros(1, 5))
    tensor([[3.]])
    """

    # The default is for torch.compile 2.11, which hashes a kernel before its __init__ has run.
    _terms: tuple[Summand, ...] = ()
    # What it was made from, for repr: named arguments, or for a plain Kernel its summands or (scale, kernel).
    _origin: tuple[Any, ...]
    # From its first eager call on: the summands, and what was prepared from them.
    _prepared: tuple[Any, PreparedKernel | None] = (None, None)
    # Makes NumPy hand `array * kernel` over.
    __array_ufunc__ = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Kernel is for annotations; make an RBF, Matern or another of its subclasses")

    def _define(self, origin: tuple[Any, ...], *parts: Summand) -> None:
        object.__setattr__(self, "_terms", parts)
        object.__setattr__(self, "_origin", origin)

    def __call__(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Tensor:
        """The kernel between the rows of ``x1`` (..., n, d) and ``x2`` (..., m, d), as (..., n, m)."""
        x1, x2, dtype = as_points(x1, x2)
        ready = prepared(self)
        if ready.is_fixed and x1.dtype is dtype and (matrix := enter(_matrix, x1, x2, ready, x1.shape[-1])) is not None:
            return matrix
        return ready.reduce(x1, x2, ALL, DENSE, dtype)

    def __add__(self, other: Any) -> "Kernel":
        if isinstance(other, Kernel):
            return _sum(self, other)
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, scale: ArrayLike) -> "Kernel":
        if isinstance(scale, Kernel):
            raise TypeError("scale is a kernel; kernels can be added, and multiplied by numbers or tensors")
        return _scaled(scale, self)

    __radd__ = __add__
    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile does not try ``__rmul__`` when a tensor is on the left, but it does come here."""
        if func.__name__ not in ("mul", "__mul__", "__rmul__") or kwargs:
            return NotImplemented
        kernel, scale = args if isinstance(args[0], Kernel) else args[::-1]
        return _scaled(scale, kernel)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("kernels are immutable: make a new one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and _identity(self._terms) == _identity(other._terms)

    def __hash__(self) -> int:
        return hash(_identity(self._terms))

    def __getstate__(self) -> dict[str, Any]:
        """Names no private class, so that ``torch.load`` need only be told to trust public ones."""
        state = {name: value for name, value in vars(self).items() if name != "_prepared"}
        # A subclass's own __setstate__ would not rebuild the summands.
        if type(self).__setstate__ is Kernel.__setstate__:
            state["_terms"] = tuple([summand.stored() for summand in self._terms])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        summands = [restored(*(item if type(item) is tuple else item.stored())) for item in state["_terms"]]
        vars(self).update(state, _terms=tuple(summands))

    def __repr__(self) -> str:
        if _is_sum(self):
            return " + ".join(map(repr, self._origin))
        if type(self) is Kernel:
            scale, kernel = self._origin
            return f"{scale!r} * ({kernel!r})" if _is_sum(kernel) else f"{scale!r} * {kernel!r}"
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._origin if value is not None)
        return f"{type(self).__name__}({arguments})"


@recipe
def _matrix(kernel: PreparedKernel, width: int) -> Outline | None:
    return kernel.outline(width, ALL, DENSE)


def _identity(value: Any) -> Any:
    """Numbers count by value, and tensors by reference."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return ("tensor", id(value)) if isinstance(value, Tensor) else value


def _is_sum(kernel: Kernel) -> bool:
    return type(kernel) is Kernel and isinstance(kernel._origin[0], Kernel)


def _sum(first: Kernel, second: Kernel) -> Kernel:
    summands = [kernel._origin if _is_sum(kernel) else (kernel,) for kernel in (first, second)]
    result = object.__new__(Kernel)
    result._define((*summands[0], *summands[1]), *first._terms, *second._terms)
    return result


def _scaled(scale: ArrayLike, kernel: Kernel) -> Kernel:
    scale, result = as_parameter("scale", scale), object.__new__(Kernel)
    result._define((scale, kernel), *[summand.scaled(scale) for summand in kernel._terms])
    return result


class _Sum(Kernel):
    """Released pickles name this class and the next. Both load as a plain Kernel."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "__class__", Kernel)


class _Scaled(_Sum):
    pass


class RBF(Kernel):
    """``exp(-r²/2)`` with ``r = ‖(x - y) / lengthscale‖``, or ``exp(-gamma ‖x - y‖²)``.

    ``lengthscale`` is a scalar, (d,) or (..., 1, d or 1); ``gamma`` is a scalar or (..., 1, 1). Give at most
    one: neither means a lengthscale of 1.

    >>> pk.RBF(gamma=1.0)(torch.zeros(1, 1), torch.ones(1, 1))
    tensor([[0.3679]])
    """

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
    """The Matérn kernel. ``nu`` is a half-integer up to 20.5, or inf for the RBF kernel.

    ``lengthscale`` is a scalar, (d,) or (..., 1, d or 1).

    >>> pk.Matern(nu=3.5)(torch.zeros(1, 1), torch.ones(1, 1))
    tensor([[0.5449]])
    """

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
    """``(1 + r² / (2 alpha)) ** -alpha`` with ``r = ‖(x - y) / lengthscale‖``.

    ``lengthscale`` is a scalar, (d,) or (..., 1, d or 1); ``alpha`` is a scalar or (..., 1, 1).

    >>> pk.RationalQuadratic()(torch.zeros(1, 2), torch.ones(1, 2))
    tensor([[0.5000]])
    """

    def __init__(self, lengthscale: ArrayLike = 1.0, *, alpha: ArrayLike = 1.0) -> None:
        lengthscale, alpha = as_parameter("lengthscale", lengthscale), as_parameter("alpha", alpha)
        summand = Summand(measures.Squared, terms.RationalQuadratic(), 0.5, lengthscale, None, ("alpha", alpha))
        self._define((("lengthscale", lengthscale), ("alpha", alpha)), summand)


class Laplacian(Kernel):
    """``exp(-‖(x - y) / lengthscale‖₁)``. ``lengthscale`` is a scalar, (d,) or (..., 1, d or 1).

    >>> pk.Laplacian(2.0)(torch.zeros(1, 2), torch.ones(1, 2))
    tensor([[0.3679]])
    """

    def __init__(self, lengthscale: ArrayLike = 1.0) -> None:
        lengthscale = as_parameter("lengthscale", lengthscale)
        summand = Summand(measures.Cityblock, _EXPONENTIAL, 1.0, lengthscale)
        self._define((("lengthscale", lengthscale),), summand)


class Polynomial(Kernel):
    """``(gamma x·y + coef0) ** degree``, for an integer degree from 1 to 1024.

    ``gamma`` and ``coef0`` are scalars or (..., 1, 1); ``gamma`` defaults to 1/d.

    >>> pk.Polynomial()(torch.ones(1, 4))
    tensor([[8.]])
    """

    def __init__(self, degree: int = 3, *, gamma: ArrayLike | None = None, coef0: ArrayLike = 1.0) -> None:
        whole = isinstance(degree, numbers.Real) and degree % 1 == 0
        degree = int(degree) if whole else as_integer("degree", degree)
        if not 1 <= degree <= _HIGHEST_DEGREE:
            raise ValueError(f"degree is {degree}; it must be an integer from 1 to {_HIGHEST_DEGREE}")
        gamma, coef0 = None if gamma is None else as_parameter("gamma", gamma), as_parameter("coef0", coef0)
        summand = Summand(measures.Dot, terms.Power(degree), 1.0, None, gamma, ("coef0", coef0), gamma is None)
        self._define((("degree", degree), ("gamma", gamma), ("coef0", coef0)), summand)


class Energy(Kernel):
    """``-‖x - y‖``. Its ``mmd2`` is the energy distance.

    >>> pk.Energy()(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
    tensor([[-5.]])
    """

    def __init__(self) -> None:
        self._define((), Summand(measures.Euclidean, terms.Negated()))


def prepared(kernel: Any) -> PreparedKernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel is {kernel!r}; it must be a pairkit kernel, such as RBF(1.0)")
    if is_compiling():
        return PreparedKernel(kernel._terms)
    summands, ready = kernel._prepared
    # A subclass may have defined itself anew.
    if summands is not kernel._terms or not ready:
        ready = prepare(kernel._terms)
        object.__setattr__(kernel, "_prepared", (kernel._terms, ready))
    return ready
