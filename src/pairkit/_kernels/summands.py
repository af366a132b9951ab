"""What a kernel is a sum of, and the form in which that is stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from pairkit._inputs.parameters import Parameter
from pairkit._kernels.columns import Selection
from pairkit._pairs.measures import Measure
from pairkit._pairs.terms import Term


class Summand(NamedTuple):
    """product(scales) * term(rate * gamma * measure(x / lengthscale, y / lengthscale), shape)

    Pickles hold the fields in this order, so a new one goes last and needs a default.
    """

    measure: type[Measure]
    term: Term
    rate: float = 1.0
    lengthscale: Parameter | None = None
    gamma: Parameter | None = None
    shape: tuple[str, Parameter] = ("", 0.0)  # with its name, for messages
    per_width: bool = False  # divides the rate by d
    scales: tuple[Parameter, ...] = ()
    columns: tuple[Selection, ...] = ()  # each chooses among those of the one before
    period: Parameter | None = None  # if given, each chosen feature becomes a point on a circle

    def scaled(self, scale: Parameter) -> "Summand":
        return self._but("scales", (*self.scales, scale))

    def on(self, selection: Selection) -> "Summand":
        return self._but("columns", (selection, *self.columns))

    def _but(self, name: str, value: Any) -> "Summand":
        """`_replace`, which torch.compile cannot follow."""
        return Summand(*[value if field == name else getattr(self, field) for field in Summand._fields])

    def parameters(self) -> tuple[Parameter | None, ...]:
        return self.lengthscale, self.gamma, self.shape[1], self.period, *self.scales

    def stored(self) -> tuple[Any, ...]:
        """As plain values, which name no class."""
        measure, term, *parameters = self
        return measure.name, (term.name, *[getattr(term, field) for field in term.fields]), *parameters

    def __reduce__(self) -> tuple[Any, ...]:
        """For a subclass of a kernel that manages its own state. Its pickles name `restored` and this module."""
        return restored, self.stored()


class Product(NamedTuple):
    """A summand that multiplies sums."""

    factors: tuple["Summands", ...]

    def scaled(self, scale: Parameter) -> "Product":
        return Product((tuple([summand.scaled(scale) for summand in self.factors[0]]), *self.factors[1:]))

    def on(self, selection: Selection) -> "Product":
        return Product(tuple([tuple([summand.on(selection) for summand in factor]) for factor in self.factors]))

    def stored(self) -> tuple[Any, ...]:
        return "*", tuple([stored(factor) for factor in self.factors])

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, self.stored()


Summands: TypeAlias = tuple[Summand | Product, ...]


def multiplied(sums: Sequence[Summands]) -> Product:
    factors: list[Summands] = []
    for side in sums:
        factors += side[0].factors if len(side) == 1 and isinstance(side[0], Product) else [side]
    return Product(tuple(factors))


def leaves(summands: Sequence[Summand | Product]) -> list[Summand]:
    """Those that are no products, at any depth."""
    found: list[Summand] = []
    for summand in summands:
        if isinstance(summand, Product):
            found += [leaf for factor in summand.factors for leaf in leaves(factor)]
        else:
            found.append(summand)
    return found


def mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Summands, with what the function gives for each tensor."""
    if isinstance(value, tuple):
        items = [mapped(item, function) for item in value]
        if isinstance(value, Product):
            return Product(*items)
        return Summand(*items) if isinstance(value, Summand) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value


def tensors_of(summands: Summands) -> list[Tensor]:
    """Each one once, in a fixed order."""
    # A tensor is hashed by its identity. torch.compile 2.11 cannot take the `id` of one that it has computed.
    distinct: dict[Tensor, Tensor] = {}
    mapped(summands, lambda tensor: distinct.setdefault(tensor, tensor))
    return list(distinct.values())


def holding(summands: Summands, tensors: Sequence[Tensor]) -> Summands:
    """With these in place of `tensors_of`."""
    others = dict(zip(tensors_of(summands), tensors, strict=True))
    return mapped(summands, lambda tensor: others[tensor])


def stored(summands: Summands) -> tuple[Any, ...]:
    return tuple([summand.stored() for summand in summands])


def restored(kind: str, parts: tuple[Any, ...], *parameters: Any) -> Summand | Product:
    if kind == "*":
        return Product(tuple([tuple([restored(*summand) for summand in factor]) for factor in parts]))
    name, *settings = parts
    return Summand(Measure.named(kind), Term.named(name)(*settings), *parameters)
