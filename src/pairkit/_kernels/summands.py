"""What a kernel is a sum of, and the form in which that is stored."""

from typing import Any, NamedTuple

from pairkit._inputs.parameters import Parameter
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

    def scaled(self, scale: Parameter) -> "Summand":
        fields = {field: getattr(self, field) for field in Summand._fields}
        return Summand(**{**fields, "scales": (*self.scales, scale)})

    def stored(self) -> tuple[Any, ...]:
        """As plain values, which name no class."""
        measure, term, *parameters = self
        return measure.name, (term.name, *[getattr(term, field) for field in term.fields]), *parameters

    def __reduce__(self) -> tuple[Any, ...]:
        """For a subclass of a kernel that manages its own state. Its pickles name `restored` and this module."""
        return restored, self.stored()


def restored(measure: str, term: tuple[Any, ...], *parameters: Any) -> Summand:
    name, *settings = term
    return Summand(Measure.named(measure), Term.named(name)(*settings), *parameters)
