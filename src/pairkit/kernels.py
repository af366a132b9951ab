"""Kernels: immutable descriptions that can be called, scaled, added and multiplied."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from pairkit._dispatch.modes import is_compiling
from pairkit._engine.entry import Outline, enter, recipe
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number
from pairkit._inputs.parameters import as_parameter
from pairkit._inputs.points import as_points
from pairkit._kernels.columns import Selection, as_given, as_selection
from pairkit._kernels.prepared import PreparedKernel, prepare
from pairkit._kernels.summands import Product, Summand, Summands, multiplied, restored, stored
from pairkit._pairs import measures, terms
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

_HIGHEST_DEGREE = 1024
_EXPONENTIAL = terms.Exponential()
_READABLE = (
    "lengthscale",
    "gamma",
    "nu",
    "alpha",
    "period",
    "degree",
    "coef0",
    "scale",
    "constant",
    "columns",
    "parts",
)


class Kernel:
    """Any kernel: one of its subclasses, or what ``+``, ``*`` and :meth:`on` make of kernels and numbers.

    A parameter is a number or a tensor. Tensors are held by reference and get gradients. A scale or an added
    constant is a scalar or (..., 1, 1), and not negative. What a kernel was made with can be read by its name, such
    as ``lengthscale``, ``scale``, ``constant`` or ``columns``, and ``parts`` holds the kernels that it was made of.

    >>> kernel = 2 * pk.RBF(5.0) * pk.Periodic() + pk.Laplacian() + 1
    >>> kernel(torch.zeros(1, 5))
    tensor([[4.]])
    >>> kernel.parts[0].parts[0].lengthscale
    5.0
    """

    # The default is for torch.compile 2.11, which hashes a kernel before its __init__ has run.
    _terms: Summands = ()
    # What it was made from, which `described` reads. Pickles hold it.
    _origin: tuple[Any, ...]
    # From its first eager call on: the summands, and what was prepared from them.
    _prepared: tuple[Any, PreparedKernel | None] = (None, None)
    # Makes NumPy hand `array * kernel` over.
    __array_ufunc__ = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Kernel is for annotations; make an RBF, Matern or another of its subclasses")

    def _define(self, origin: tuple[Any, ...], *parts: Summand | Product) -> None:
        object.__setattr__(self, "_terms", parts)
        object.__setattr__(self, "_origin", origin)

    def __call__(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Tensor:
        """The kernel between the rows of ``x1`` (..., n, d) and ``x2`` (..., m, d), as (..., n, m)."""
        x1, x2, dtype = as_points(x1, x2)
        ready = prepared(self)
        if ready.is_fixed and x1.dtype is dtype and (matrix := enter(_matrix, x1, x2, ready, x1.shape[-1])) is not None:
            return matrix
        return ready.reduce(x1, x2, ALL, DENSE, dtype)

    def diag(self, x: ArrayLike) -> Tensor:
        """The diagonal of ``kernel(x)``, as (..., n), without the rest of the matrix.

        >>> (2 * pk.RBF() + pk.Polynomial(2, gamma=1.0, coef0=0.0)).diag(torch.tensor([[0.0], [2.0]]))
        tensor([ 2., 18.])
        """
        x, _, dtype = as_points(x, None, ("x", ""))
        return prepared(self).diagonal(x, dtype)

    def on(self, columns: Any) -> "Kernel":
        """The kernel of some columns of the points alone: an integer, a sequence of them, or a slice.

        A parameter with an entry for each feature has one for each of these columns.

        >>> pk.RBF().on([0, 2])(torch.tensor([[0.0, 5.0, 0.0]]), torch.tensor([[1.0, -5.0, 0.0]]))
        tensor([[0.6065]])
        """
        return _restricted(as_selection(columns), self)

    def __add__(self, other: Any) -> "Kernel":
        return _sum(self, other) if isinstance(other, Kernel) else _with_constant(self, other, 1)

    def __radd__(self, other: Any) -> "Kernel":
        return _with_constant(self, other, -1)

    def __mul__(self, scale: Any) -> "Kernel":
        if isinstance(scale, KernelHolder):
            return NotImplemented
        return _product(self, scale) if isinstance(scale, Kernel) else _scaled(scale, self)

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile does not try ``__rmul__`` or ``__radd__`` with a tensor on the left, but it does come here."""
        if func.__name__ in ("mul", "__mul__", "__rmul__") and not kwargs:
            return args[0].__mul__(args[1]) if isinstance(args[0], Kernel) else args[1].__rmul__(args[0])
        if func.__name__ in ("add", "__add__", "__radd__") and not kwargs:
            return args[0].__add__(args[1]) if isinstance(args[0], Kernel) else args[1].__radd__(args[0])
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        """Not properties, which would keep a subclass from storing attributes of these names."""
        if name in _READABLE:
            kind, arguments, parts = described(self)
            for known, value in arguments:
                if known == name:
                    return as_given(value) if name == "columns" else value
            if name == "parts" or len(parts) == 1:
                return parts if name == "parts" else getattr(parts[0], name)
            if parts:
                raise AttributeError(f"a {'sum' if kind == '+' else 'product'} has no {name}; read those of its .parts")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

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
            state["_terms"] = stored(self._terms)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        summands = [restored(*(item if type(item) is tuple else item.stored())) for item in state["_terms"]]
        vars(self).update(state, _terms=tuple(summands))

    def __repr__(self) -> str:
        kind, arguments, parts = described(self)
        if type(self) is not Kernel:
            text = ", ".join(f"{name}={value!r}" for name, value in arguments if value is not None)
            return f"{type(self).__name__}({text})"
        if kind == "+":
            return _sum_text(parts)
        if kind == "*":
            others = [_operand_text(part, ("+", "scaled")) for part in parts[1:]]
            return " * ".join([_operand_text(parts[0], ("+",)), *others])
        ((_, value),) = arguments
        if kind == "on":
            return f"{_operand_text(parts[0], ('+', '*', 'scaled'))}.on({as_given(value)})"
        return f"{value!r} * {_operand_text(parts[0], ('+', '*', 'scaled'))}" if parts else repr(value)


class KernelHolder:
    """Goes wherever a kernel does, and stands for its current one."""

    @property
    def kernel(self) -> Kernel:
        raise NotImplementedError


KernelLike: TypeAlias = Kernel | KernelHolder


@recipe
def _matrix(kernel: PreparedKernel, width: int) -> Outline | None:
    return kernel.outline(width, ALL, DENSE)


def _identity(value: Any) -> Any:
    """Numbers count by value, and tensors by reference."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return ("tensor", id(value)) if isinstance(value, Tensor) else value


def _composite(origin: tuple[Any, ...], summands: Summands) -> Kernel:
    result = object.__new__(Kernel)
    object.__setattr__(result, "_terms", summands)
    object.__setattr__(result, "_origin", origin)
    return result


def _operands(kind: str, kernel: Kernel) -> tuple[Kernel, ...]:
    """Its parts if it is of this kind, and otherwise itself."""
    if type(kernel) is not Kernel:
        return (kernel,)
    own_kind, _, parts = described(kernel)
    return parts if own_kind == kind else (kernel,)


def _constant(constant: ArrayLike) -> Kernel:
    constant = as_parameter("constant", constant)
    return _composite(("constant", constant), (Summand(measures.Squared, terms.Constant(), scales=(constant,)),))


def _with_constant(kernel: Kernel, constant: Any, order: int) -> Any:
    if not (isinstance(constant, (float, int, numbers.Real, Tensor, list, tuple)) or hasattr(constant, "__array__")):
        return NotImplemented
    # sum() starts from 0.
    return kernel if isinstance(constant, int) and constant == 0 else _sum(*(kernel, _constant(constant))[::order])


def _scaled(scale: ArrayLike, kernel: Kernel) -> Kernel:
    scale = as_parameter("scale", scale)
    return _composite((scale, kernel), tuple([summand.scaled(scale) for summand in kernel._terms]))


def _sum(first: Kernel, *others: Kernel) -> Kernel:
    parts, summands = _operands("+", first), first._terms
    for kernel in others:
        parts, summands = parts + _operands("+", kernel), summands + kernel._terms
    return _composite(parts, summands)


def _product(*kernels: Kernel) -> Kernel:
    parts = [part for kernel in kernels for part in _operands("*", kernel)]
    return _composite(("*", *parts), (multiplied([kernel._terms for kernel in kernels]),))


def _restricted(selection: Selection, kernel: Kernel) -> Kernel:
    return _composite(("on", selection, kernel), tuple([summand.on(selection) for summand in kernel._terms]))


def described(kernel: Kernel) -> tuple[str, tuple[tuple[str, Any], ...], tuple[Kernel, ...]]:
    """Its kind, its named arguments and the kernels that it was made of. A subclass counts as its parent."""
    origin = kernel._origin
    if type(kernel) is not Kernel:
        kinds = [name for name, family in _FAMILIES.items() if isinstance(kernel, family)]
        return kinds[0] if kinds else type(kernel).__name__, origin, ()
    if isinstance(origin[0], Kernel):
        return "+", (), origin
    first, rest = origin[0], origin[1:]
    if not isinstance(first, str):
        return "scaled", (("scale", first),), rest
    if first == "*":
        return first, (), rest
    return first, (("columns" if first == "on" else first, rest[0]),), rest[1:]


def made(kind: str, arguments: dict[str, Any], parts: Sequence[Kernel]) -> Kernel:
    """The inverse of `described`."""
    if kind in _FAMILIES:
        return _FAMILIES[kind](**arguments)
    return _COMPOSERS[kind](*arguments.values(), *parts)


def _operand_text(kernel: Kernel, looser: tuple[str, ...]) -> str:
    return f"({kernel!r})" if described(kernel)[0] in looser else repr(kernel)


def _sum_text(parts: Sequence[Kernel]) -> str:
    """Python would add two leading constants to each other."""
    if len(parts) > 2 and described(parts[0])[0] == described(parts[1])[0] == "constant":
        return f"{parts[0]!r} + ({_sum_text(parts[1:])})"
    return " + ".join(map(repr, parts))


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


class Periodic(Kernel):
    """``exp(-2 Σ sin²(π (x - y) / period) / lengthscale²)``, summed over the features.

    ``lengthscale`` and ``period`` are scalars, (d,) or (..., 1, d or 1). It is as accurate a million periods from the
    origin as at it.

    >>> pk.Periodic(period=7.0)(torch.zeros(1, 1), torch.tensor([[3.5], [7e6]]))
    tensor([[0.1353, 1.0000]])
    """

    def __init__(self, lengthscale: ArrayLike = 1.0, *, period: ArrayLike = 1.0) -> None:
        lengthscale, period = as_parameter("lengthscale", lengthscale), as_parameter("period", period)
        summand = Summand(measures.Squared, _EXPONENTIAL, 0.5, lengthscale, period=period)
        self._define((("lengthscale", lengthscale), ("period", period)), summand)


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


# A pickle of a Learnable holds these names.
_FAMILIES: dict[str, type[Kernel]] = {
    family.__name__: family for family in (RBF, Matern, RationalQuadratic, Laplacian, Periodic, Polynomial, Energy)
}
_COMPOSERS: dict[str, Callable[..., Kernel]] = {
    "+": _sum,
    "*": _product,
    "scaled": _scaled,
    "on": _restricted,
    "constant": _constant,
}


def prepared(kernel: Any, name: str = "kernel") -> PreparedKernel:
    if not isinstance(kernel, Kernel):
        if not isinstance(kernel, KernelHolder):
            raise TypeError(f"{name} is {kernel!r}; it must be a pairkit kernel, such as RBF(1.0)")
        kernel = kernel.kernel
    if is_compiling():
        return PreparedKernel(kernel._terms)
    summands, ready = kernel._prepared
    # A subclass may have defined itself anew.
    if summands is not kernel._terms or not ready:
        ready = prepare(kernel._terms)
        object.__setattr__(kernel, "_prepared", (kernel._terms, ready))
    return ready
