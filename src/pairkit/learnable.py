"""A kernel as a module, whose numbers an optimiser can fit."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pairkit._dispatch import onnx
from pairkit._dispatch.floats import HOST
from pairkit._inputs.arguments import ArrayLike
from pairkit._kernels.algebra import Kernel, KernelHolder, described, with_tensor
from pairkit.kernels import Energy, made

_LEARNED = ("scale", "constant", "lengthscale", "gamma", "alpha", "period")

# (kind, arguments, parts), as `described` gives them, in plain tuples that a pickle can hold. Each argument is (name,
# how, what): a "fixed" value, the attribute that holds a "tensor" or the "log" of one, or the names of a child and of
# the tensor that is "held" there. The kind "module" has a child's name for its arguments.
_Template: TypeAlias = tuple[str, Any, tuple[Any, ...]]


class Learnable(nn.Module, KernelHolder):
    """A kernel as an `nn.Module`, whose parameters an optimiser can fit. It goes wherever a kernel does.

    What becomes of each of the kernel's values depends on how it was given:

    - A number, list or NumPy array is learned, if it is a scale, a constant, a `lengthscale`, `gamma`, `alpha` or
      `period`. It becomes a parameter such as `log_lengthscale_0`, which holds its logarithm in torch's default dtype.
    - An `nn.Parameter` is registered as it is, under a name such as `lengthscale_0`. Nothing keeps it positive.
    - Any other tensor becomes a buffer with such a name, and so stays fixed.
    - Columns, and a number for `nu`, `degree` or `coef0`, are settings. They are not in the `state_dict`.

    Formula:
        ```text
        value = exp(clamp(log_value, −87, 87))      (±708 in float64)
        ```

    Args:
        kernel: The kernel, with the values to start from.

    Raises:
        TypeError: If `kernel` is not a `Kernel`, or is a `Learnable` already.
        ValueError: If a number to be learned is 0, or is outside the range of the formula.

    Notes:
        - Thanks to the clamp, any step of an optimiser leaves a learned number valid.
        - Each name is numbered from left to right, and a scale comes before the kernel that it scales. A kernel or
          tensor that is used twice counts once.
        - Taking the logarithm rounds a number, and the rounding of a period adds up over many periods. To keep a
          period exact, give it as a float64 tensor.
        - `+`, `*` and `on` give another `Learnable`, which shares these parameters and learns no new ones. Its names
          have a prefix for each module in it, as in `part_0.log_scale_0`. Make it outside compiled code.
        - A `Learnable` follows `to`, `load_state_dict(assign=True)` and `torch.func.functional_call`. A plain kernel
          that is stored on a module does not: it silently goes on using the tensors that it was made from.

    Examples:
        >>> kernel = pk.Learnable(2.0 * pk.RBF([1.0, 3.0]))
        >>> [name for name, _ in kernel.named_parameters()]
        ['log_scale_0', 'log_lengthscale_0']
        >>> kernel.kernel.lengthscale.detach()
        tensor([1., 3.])
    """

    # Makes NumPy hand `array * kernel` over.
    __array_ufunc__ = None
    _template: _Template
    _is_assembled = False

    def __init__(self, kernel: Kernel) -> None:
        if not isinstance(kernel, Kernel):
            cure = "it is learnable already" if isinstance(kernel, Learnable) else "it must be a pairkit kernel"
            raise TypeError(f"kernel is a {type(kernel).__name__}; {cure}")
        super().__init__()
        self._template = _Registrar(self, learns=True).template(kernel)

    @property
    def kernel(self) -> Kernel:
        """The current `Kernel`. Gradients flow through it, so read it again after each step of an optimiser."""
        return self._made(self._template, {})

    def forward(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Tensor:
        """The current kernel's matrix, as `self.kernel(x1, x2)`.

        Formula:
            ```text
            out[i, j] = k(x1[i], x2[j])
            ```

        Args:
            x1: Points, `(..., n, d)`.
            x2: Points, `(..., m, d)`, or None for `x1`.

        Returns:
            The matrix, `(..., n, m)`.

        Raises:
            ValueError: Where calling a [`Kernel`][pairkit.Kernel] would.

        Examples:
            >>> pk.Learnable(pk.RBF())(torch.zeros(1, 2)).detach()
            tensor([[1.]])
        """
        return self.kernel(x1, x2)

    def diag(self, x: ArrayLike) -> Tensor:
        """The diagonal of the current kernel's matrix, as `self.kernel.diag(x)`.

        Formula:
            ```text
            out[i] = k(x[i], x[i])
            ```

        Args:
            x: Points, `(..., n, d)`.

        Returns:
            The diagonal, `(..., n)`.

        Raises:
            ValueError: Where calling a [`Kernel`][pairkit.Kernel] would.

        Examples:
            >>> pk.Learnable(pk.RBF() + 1).diag(torch.zeros(1, 2)).detach()
            tensor([2.])
        """
        return self.kernel.diag(x)

    def on(self, columns: Any) -> "Learnable":
        """The same kernel, applied to some columns of the points alone, as by [`Kernel.on`][pairkit.Kernel.on].

        Formula:
            ```text
            kernel.on(columns)(x, y) = kernel(x[columns], y[columns])
            ```

        Args:
            columns: An integer, a sequence or array of integers, or a slice.

        Returns:
            A `Learnable` that shares this one's parameters.

        Raises:
            TypeError: If `columns` holds anything but integers.
            ValueError: If `columns` is empty, or is a slice with a step of 0.

        Examples:
            >>> pk.Learnable(pk.RBF()).on(0).kernel.columns
            (0,)
        """
        return self._in_place_of_blank(_BLANK.on(columns))

    def __add__(self, other: Any) -> "Learnable":
        """The sum with a kernel, a constant or another `Learnable`, on either side.

        Args:
            other: The other operand. Its numbers stay fixed, unless it is a `Learnable`.

        Returns:
            A `Learnable` that shares the parameters of its operands.

        Raises:
            ValueError: If a constant is not a scalar or `(..., 1, 1)`, or is negative or not finite.
        """
        if isinstance(other, Learnable):
            return self._beside("+", other)
        return self._in_place_of_blank(_BLANK.__add__(other))

    def __radd__(self, other: Any) -> "Learnable":
        return self._in_place_of_blank(other + _BLANK if isinstance(other, Kernel) else _BLANK.__radd__(other))

    def __mul__(self, other: Any) -> "Learnable":
        """The product with a kernel, a scale or another `Learnable`, on either side.

        Args:
            other: The other operand. Its numbers stay fixed, unless it is a `Learnable`.

        Returns:
            A `Learnable` that shares the parameters of its operands.

        Raises:
            ValueError: If a scale is not a scalar or `(..., 1, 1)`, or is negative or not finite.
        """
        return self._beside("*", other) if isinstance(other, Learnable) else self._in_place_of_blank(_BLANK * other)

    def __rmul__(self, other: Any) -> "Learnable":
        return self._in_place_of_blank(other * _BLANK)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_tensor(Learnable, func, args, kwargs)

    def extra_repr(self) -> str:
        """The values that `print` shows, with each logarithm turned back into its number.

        Returns:
            One line for each parameter and buffer.
        """
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        values = [(name, _positive(tensor) if name.startswith("log_") else tensor) for name, tensor in tensors]
        return "\n".join(f"{name.removeprefix('log_')}={value.detach()!r}" for name, value in values)

    def _made(self, template: _Template, known: dict[str, Any]) -> Kernel:
        """Each attribute is evaluated once, so that terms which share a parameter can still share a pass."""
        kind, arguments, parts = template
        if kind == "module":
            if arguments not in known:
                known[arguments] = getattr(self, arguments).kernel
            return known[arguments]
        values = {name: self._value(how, what, known) for name, how, what in arguments}
        return made(kind, values, [self._made(part, known) for part in parts])

    def _value(self, how: str, what: Any, known: dict[str, Any]) -> Any:
        if how == "fixed":
            return what
        if how == "held":
            return getattr(getattr(self, what[0]), what[1])
        if what not in known:
            known[what] = _positive(getattr(self, what)) if how == "log" else getattr(self, what)
        return known[what]

    def _in_place_of_blank(self, kernel: Kernel) -> "Learnable":
        if kernel is NotImplemented:
            return NotImplemented
        if kernel is _BLANK:
            return self
        assembly, holder = _Assembly(), Learnable(Energy())
        template = _Registrar(holder, learns=False).template(kernel)
        return assembly.finished(assembly.around(assembly.adopted(self), template, holder))

    def _beside(self, kind: str, other: "Learnable") -> "Learnable":
        assembly = _Assembly()
        return assembly.finished(_flat(kind, (), [assembly.adopted(self), assembly.adopted(other)]))


# Marks a module's place in an expression.
_BLANK = Energy()


def _flat(kind: str, arguments: Any, parts: list[_Template]) -> _Template:
    """A long sum or product must stay within Python's limit on recursion."""
    if kind in ("+", "*"):
        parts = [operand for part in parts for operand in (part[2] if part[0] == kind else [part])]
    return kind, arguments, tuple(parts)


class _Assembly:
    """Makes the module for an expression. Its children hold the tensors, and have no children of their own.

    Each is registered once, as `functional_call` does not restore a module that has two names.
    """

    def __init__(self) -> None:
        self._result = Learnable(Energy())
        self._names: dict[int, str] = {}

    def finished(self, template: _Template) -> Learnable:
        self._result._template, self._result._is_assembled = template, True
        return self._result

    def adopted(self, module: Learnable) -> _Template:
        return self._renamed(module._template, module) if module._is_assembled else ("module", self._name(module), ())

    def around(self, inner: _Template, template: _Template, holder: Learnable) -> _Template:
        """The template of an expression whose tensors the holder has, with `inner` for its blank."""
        kind, arguments, parts = template
        if kind == "blank":
            return inner
        sources = [
            (name, how, what) if how == "fixed" else (name, "held", (self._name(holder), what))
            for name, how, what in arguments
        ]
        return _flat(kind, tuple(sources), [self.around(inner, part, holder) for part in parts])

    def _renamed(self, template: _Template, module: Learnable) -> _Template:
        kind, arguments, parts = template
        if kind == "module":
            return kind, self._name(getattr(module, arguments)), ()
        sources = [
            (name, how, what if how == "fixed" else (self._name(getattr(module, what[0])), what[1]))
            for name, how, what in arguments
        ]
        return kind, tuple(sources), tuple([self._renamed(part, module) for part in parts])

    def _name(self, child: Learnable) -> str:
        if id(child) not in self._names:
            self._names[id(child)] = f"part_{len(self._names)}"
            self._result.add_module(self._names[id(child)], child)
        return self._names[id(child)]


def _limit(dtype: torch.dtype) -> float:
    """Of a logarithm whose exponential is a normal number."""
    return math.floor(-math.log(torch.finfo(dtype).tiny))


@onnx.translated
def _positive(log: Tensor) -> Tensor:
    """Whatever step a line search tries."""
    dtype = torch.promote_types(log.dtype, torch.float32)
    return log.to(dtype).clamp(-_limit(dtype), _limit(dtype)).exp()


class _Registrar:
    """Gives a module a kernel's tensors, numbered by name from left to right. A `state_dict` holds those names."""

    def __init__(self, module: Learnable, learns: bool) -> None:
        self._module, self._learns = module, learns
        self._counts: dict[str, int] = {}
        # By identity, so that a kernel or a tensor that is used twice stays one.
        self._templates: dict[int, _Template] = {id(_BLANK): ("blank", (), ())}
        self._attributes: dict[int, str] = {}

    def template(self, kernel: Kernel) -> _Template:
        if id(kernel) not in self._templates:
            kind, arguments, parts = described(kernel)
            sources = tuple([(name, *self._source(name, value)) for name, value in arguments])
            self._templates[id(kernel)] = kind, sources, tuple([self.template(part) for part in parts])
        return self._templates[id(kernel)]

    def _source(self, name: str, value: Any) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            if id(value) not in self._attributes:
                attribute = self._attributes[id(value)] = self._numbered(name)
                if isinstance(value, nn.Parameter):
                    self._module.register_parameter(attribute, value)
                else:
                    self._module.register_buffer(attribute, value)
            return "tensor", self._attributes[id(value)]
        if not self._learns or name not in _LEARNED or value is None:
            return "fixed", value
        dtype, logs = torch.get_default_dtype(), torch.tensor(value, dtype=torch.float64, device=HOST).log()
        if (logs.abs() > _limit(torch.promote_types(dtype, torch.float32))).any():
            raise ValueError(
                f"{name} is {value}, but to be learned it must be above 0 and within the range of {dtype}; "
                "to keep it fixed, give it as a tensor"
            )
        attribute = f"log_{self._numbered(name)}"
        self._module.register_parameter(attribute, nn.Parameter(logs.to(torch.get_default_device(), dtype)))
        return "log", attribute

    def _numbered(self, name: str) -> str:
        self._counts[name] = self._counts.get(name, -1) + 1
        return f"{name}_{self._counts[name]}"
