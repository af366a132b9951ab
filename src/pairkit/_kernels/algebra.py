"""What every kernel can do: be called, scaled, added, multiplied and restricted to columns."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from pairkit._dispatch.modes import is_compiling
from pairkit._engine.entry import Outline, enter, recipe
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.parameters import as_parameter
from pairkit._inputs.points import as_points
from pairkit._kernels.columns import Selection, as_given, as_selection
from pairkit._kernels.prepared import PreparedKernel, prepare
from pairkit._kernels.summands import Product, Summand, Summands, multiplied, restored, stored
from pairkit._pairs import measures, terms
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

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
    """The type of every kernel: a named one such as `RBF`, or what `+`, `*` and `on` make of kernels and numbers.

    A kernel is an immutable, hashable value. Call it for its matrix, or pass it to a function that takes a kernel.
    `Kernel` itself is for annotations, `isinstance` and `torch.load`.

    A kernel's arguments can be read back by name, such as `lengthscale` or `nu`, also through any scale or `on` around
    it. A scaled kernel has a `scale`, and the result of `on` has `columns`. A sum or a product has `parts`, the tuple
    of its operands, in which an added constant is a part with a `constant`.

    Formula:
        ```text
        (a + b)(x, y)       = a(x, y) + b(x, y)
        (a + c)(x, y)       = a(x, y) + c
        (a * b)(x, y)       = a(x, y) · b(x, y)
        (c * a)(x, y)       = c · a(x, y)
        a.on(columns)(x, y) = a(x[columns], y[columns])
        ```

    Raises:
        TypeError: If it is constructed directly.
        AttributeError: On setting an attribute, or on reading a parameter of a sum or product: read its `parts`.

    Notes:
        - A scale or constant `c` is finite and not negative: a scalar, or `(..., 1, 1)` for a batch. Python's
          `sum(kernels)` works too.
        - A tensor parameter is held by reference: the kernel sees in-place updates, and the tensor gets a gradient. If
          a parameter is computed, as in `softplus(raw)`, make a new kernel at each step.
        - Lists and NumPy arrays are copied, so a list of tensors that need gradients raises `TypeError`.
        - A parameter's leading dimensions are batch dimensions, which broadcast with those of the points.
        - A parameter out of range raises `ValueError`, when the kernel is made and again at each call. On a GPU or
          while tracing, a tensor's values are not checked, and such a value gives NaN.
        - A lengthscale cannot be infinite. To ignore a feature, use `on`.
        - In `==` and `hash`, numbers count by value and tensors by identity.

    Examples:
        >>> kernel = 2 * pk.RBF(5.0) * pk.Periodic() + pk.Laplacian() + 1
        >>> kernel(torch.zeros(1, 5))
        tensor([[4.]])
        >>> kernel.parts[0].parts[0].lengthscale
        5.0
    """

    # The named kernel that it is, or that its class derives from.
    _family = ""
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
        """The kernel between each row of `x1` and each row of `x2`.

        Formula:
            ```text
            out[i, j] = k(x1[i], x2[j])
            ```

        Args:
            x1: Points, `(..., n, d)`.
            x2: Points, `(..., m, d)`. None means `x1`, which takes half the work and gives an exactly symmetric matrix.

        Returns:
            The matrix, `(..., n, m)`, in the points' dtype. The points and every tensor parameter get gradients.

        Raises:
            ValueError: If the shapes of the points and parameters do not fit each other, a parameter is out of range,
                `on` names a column that the points lack, or a product has too many factors (see Limits in the manual).

        Notes:
            - A NaN in a row affects only that row's pairs.
            - Derivatives of every order are right at coincident points too. For example, ∂²k/∂x∂y there is 3 for
              `Matern(nu=1.5)` and 5/3 for `Matern(nu=2.5)`. `Matern(nu=0.5)`, `Laplacian` and `Energy` have no
              derivative there, and it counts as 0.

        Examples:
            >>> pk.RBF()(torch.tensor([[0.0], [1.0]]))
            tensor([[1.0000, 0.6065],
                    [0.6065, 1.0000]])
        """
        x1, x2, dtype = as_points(x1, x2)
        ready = prepared(self)
        if ready.is_fixed and x1.dtype is dtype and (matrix := enter(_matrix, x1, x2, ready, x1.shape[-1])) is not None:
            return matrix
        return ready.reduce(x1, x2, ALL, DENSE, dtype)

    def diag(self, x: ArrayLike) -> Tensor:
        """The diagonal of `kernel(x)`, without computing the rest of the matrix.

        Formula:
            ```text
            out[i] = k(x[i], x[i])
            ```

        Args:
            x: Points, `(..., n, d)`.

        Returns:
            The diagonal, `(..., n)`.

        Raises:
            ValueError: Where `kernel(x)` would.

        Examples:
            >>> (2 * pk.RBF() + pk.Polynomial(2, gamma=1.0, coef0=0.0)).diag(torch.tensor([[0.0], [2.0]]))
            tensor([ 2., 18.])
        """
        x, _, dtype = as_points(x, None, ("x", ""))
        return prepared(self).diagonal(x, dtype)

    def on(self, columns: Any) -> "Kernel":
        """The same kernel, applied to some columns of the points alone.

        Formula:
            ```text
            kernel.on(columns)(x, y) = kernel(x[columns], y[columns])
            ```

        Args:
            columns: An integer, a sequence or array of integers, or a slice. Integers may be negative or repeated.

        Returns:
            A new kernel.

        Raises:
            TypeError: If `columns` holds anything but integers, such as a boolean mask or names.
            ValueError: If `columns` is empty, or is a slice with a step of 0.

        Notes:
            - A parameter with an entry for each feature has one for each chosen column.
            - In `kernel.on(inner).on(outer)`, `inner` chooses among the columns that `outer` has chosen.
            - A column that no term of a kernel reads may hold NaN.

        Examples:
            >>> pk.RBF().on([0, 2])(torch.tensor([[0.0, 5.0, 0.0]]), torch.tensor([[1.0, -5.0, 0.0]]))
            tensor([[0.6065]])
        """
        return _restricted(as_selection(columns), self)

    def __add__(self, other: Any) -> "Kernel":
        """The sum with another kernel or with a constant, which may stand on either side. `sum(kernels)` works too.

        Formula:
            ```text
            (a + b)(x, y) = a(x, y) + b(x, y)
            (a + c)(x, y) = a(x, y) + c
            ```

        Args:
            other: A kernel, or a constant: a scalar or `(..., 1, 1)`, finite and not negative.

        Returns:
            A new kernel, whose `parts` are the operands.

        Raises:
            ValueError: If the constant has another shape, or is out of range.

        Examples:
            >>> (pk.RBF() + pk.Laplacian() + 0.5).parts
            (RBF(lengthscale=1.0), Laplacian(lengthscale=1.0), 0.5)
        """
        return _sum(self, other) if isinstance(other, Kernel) else _with_constant(self, other, 1)

    def __radd__(self, other: Any) -> "Kernel":
        return _with_constant(self, other, -1)

    def __mul__(self, scale: Any) -> "Kernel":
        """The product with a scale, which may stand on either side, or with another kernel, pair by pair.

        Formula:
            ```text
            (c * a)(x, y) = c · a(x, y)
            (a * b)(x, y) = a(x, y) · b(x, y)
            ```

        Args:
            scale: A scalar or `(..., 1, 1)`, finite and not negative; or a kernel.

        Returns:
            A new kernel, which has that `scale`, or whose `parts` are the factors.

        Raises:
            ValueError: If the scale has another shape, or is out of range.

        Notes:
            - A product with an `Energy` factor is not positive definite in any sense. It is not a covariance, and its
              MMD is not a distance.

        Examples:
            >>> (3 * pk.RBF() * pk.Periodic())(torch.zeros(1, 1))
            tensor([[3.]])
        """
        if isinstance(scale, KernelHolder):
            return NotImplemented
        return _product(self, scale) if isinstance(scale, Kernel) else _scaled(scale, self)

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_tensor(Kernel, func, args, kwargs)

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


def with_tensor(kind: type[Any], func: Any, args: Any, kwargs: Any) -> Any:
    """A `__torch_function__`. torch.compile comes there for `*` and `+` with a tensor, and tries no `__rmul__`."""
    if func.__name__ in ("mul", "__mul__", "__rmul__") and not kwargs:
        return args[0].__mul__(args[1]) if isinstance(args[0], kind) else args[1].__rmul__(args[0])
    if func.__name__ in ("add", "__add__", "__radd__") and not kwargs:
        return args[0].__add__(args[1]) if isinstance(args[0], kind) else args[1].__radd__(args[0])
    return NotImplemented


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
    """`order` is 1 for `kernel + constant`, and -1 for `constant + kernel`."""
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
        return kernel._family or type(kernel).__name__, origin, ()
    if isinstance(origin[0], Kernel):
        return "+", (), origin
    first, rest = origin[0], origin[1:]
    if not isinstance(first, str):
        return "scaled", (("scale", first),), rest
    if first == "*":
        return first, (), rest
    return first, (("columns" if first == "on" else first, rest[0]),), rest[1:]


def _operand_text(kernel: Kernel, looser: tuple[str, ...]) -> str:
    return f"({kernel!r})" if described(kernel)[0] in looser else repr(kernel)


def _sum_text(parts: Sequence[Kernel]) -> str:
    """Python would add two leading constants to each other."""
    if len(parts) > 2 and described(parts[0])[0] == described(parts[1])[0] == "constant":
        return f"{parts[0]!r} + ({_sum_text(parts[1:])})"
    return " + ".join(map(repr, parts))


# A pickle of a Learnable holds these names.
COMPOSERS: dict[str, Callable[..., Kernel]] = {
    "+": _sum,
    "*": _product,
    "scaled": _scaled,
    "on": _restricted,
    "constant": _constant,
}


def prepared(kernel: Any, name: str = "kernel") -> PreparedKernel:
    """Checks a call's kernel argument, and gives the form of it that computes."""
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
