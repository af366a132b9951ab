"""The description of one pairwise computation, which every back end reads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pairkit._pairs.measures import Measure
from pairkit._pairs.record import Record
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.terms import Form, Profile

# Tensors to fill, by the name of the tensor whose gradient each is.
Gradients: TypeAlias = dict[str, Tensor]


@dataclass(eq=False, slots=True)
class Points:
    """One side of the pairs."""

    # (..., count, width), with a width of at least 1. It is floating-point, or bytes for a measure that counts bits.
    data: Tensor
    # Where the native back end keeps what it prepares from these points for a search, if anywhere.
    store: object = None

    def holding(self, data: Tensor) -> "Points":
        return self if data is self.data else Points(data)

    @property
    def count(self) -> int:
        return self.data.shape[-2]

    @property
    def width(self) -> int:
        return self.data.shape[-1]


class Partners(NamedTuple):
    """The rows of x2 that some rows of x1 meet, as (rows, partners) each."""

    indices: Tensor
    counts: Tensor  # False where a row has no more, and its index is that of any row

    def take(self, by_row: Tensor, missing: float) -> Tensor:
        """(..., rows, partners, c), from a line of c for each row of x2."""
        if by_row.shape[-2] == 0:
            by_row = torch.nn.functional.pad(by_row, (0, 0, 0, 1))
        return by_row[..., self.indices, :].masked_fill(~self.counts.unsqueeze(-1), missing)


class PairSet(Record):
    """Which pairs there are."""

    def partners(self, operation: "Operation") -> int:
        """The most points that one row of x1 meets."""
        return (operation.x2 or operation.x1).data.shape[-2]

    def is_symmetric(self, operation: "Operation") -> bool:
        """Whether it holds (j, i) as well as (i, j), with the same value."""
        return False

    def values(self, operation: "Operation", begin: int, end: int) -> Tensor:
        """The values of some rows of x1, each against its partners."""
        raise NotImplementedError

    def own_partners(self, begin: int, end: int) -> Partners | None:
        """Those of `values`, for a reduction that reads more of a partner than its value. None for all of x2."""
        return None

    def transposed(self) -> "PairSet":
        """The pairs (j, i)."""
        raise NotImplementedError

    def of_rows(self, rows: Tensor) -> "PairSet":
        """Its pairs, for an x1 that holds only these rows, whose numbers rise."""
        raise NotImplementedError

    def meets_any(self, flags: Tensor, m: int) -> Tensor:
        """For each of the m rows of x2, whether it meets one of the rows of x1 that are flagged in (..., n, 1)."""
        return flags.any(-2, keepdim=True)


class Reduction(Record):
    """What is done with the pairs' values."""

    # The pair sets that its formula takes.
    takes: ClassVar[tuple[type[PairSet], ...]] = ()
    # The dimension along which the parts of the result follow each other, or None if they add up.
    axis: ClassVar[int | None] = -2
    # Whether a back end's backward must be given forward's result.
    needs_result: ClassVar[bool] = False
    # Whether its result is one number for each batch entry, whose gradients need not wait for the incoming one.
    is_scalar: ClassVar[bool] = False
    # Whether it looks up each row of x1 in x2, which a back end may prepare for that.
    searches: ClassVar[bool] = False
    # Those of its tensors that have a line for each row of x1.
    by_query: ClassVar[tuple[str, ...]] = ()

    @property
    def form(self) -> Form:
        """Of the kernel's values."""
        return "value"

    def shape(self, operation: "Operation") -> tuple[int, int]:
        """The result's last two dimensions."""
        raise NotImplementedError

    def formula(self, operation: "Operation", begin: int, end: int) -> Tensor:
        """The part of the result that a range of rows gives, in differentiable tensor code."""
        raise NotImplementedError

    def rows(self, n: int) -> int:
        """How many rows the formula has, for n points in x1."""
        return n

    def start(self, n: int, row: int) -> int:
        """Where a row's part starts along the axis."""
        return row

    def is_mirrored(self, operation: "Operation") -> bool:
        """Whether the result must equal its transpose, bit for bit."""
        return False

    def pull_back(
        self, operation: "Operation", upstream: Tensor, gradients: Gradients, compute: Callable[["Operation"], Tensor]
    ) -> Gradients:
        """Fills the gradients that are operations themselves, and returns those that are left to the back end."""
        return gradients


@dataclass(eq=False, slots=True)
class Operation:
    """reduction(profile(measure(x1ᵢ, x2ⱼ))) over the pairs (i, j) of a pair set.

    It is computed in float64 if either side is float64, and in float32 otherwise.
    """

    x1: Points
    x2: Points | None  # None pairs x1 with itself
    pairs: PairSet
    measure: Measure
    profile: Profile | None  # None for a plain distance
    reduction: Reduction
    dtype: torch.dtype  # of the result

    @property
    def second(self) -> Points:
        return self.x1 if self.x2 is None else self.x2

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by name, in a fixed order."""
        found = {"x1": self.x1.data} if self.x2 is None else {"x1": self.x1.data, "x2": self.x2.data}
        for record in (self.pairs, self.measure, self.profile, self.reduction):
            if record is not None:
                for field in record.tensor_fields:
                    if (tensor := getattr(record, field)) is not None:
                        found[field] = tensor
        return found

    def holding(self, tensors: Mapping[str, Any]) -> "Operation":
        """The same, with these tensors in place of those of their names."""
        return Operation(
            self.x1.holding(tensors["x1"]) if "x1" in tensors else self.x1,
            self.second.holding(tensors["x2"]) if "x2" in tensors else self.x2,
            self.pairs.holding(tensors),
            self.measure.holding(tensors),
            None if self.profile is None else self.profile.holding(tensors),
            self.reduction.holding(tensors),
            self.dtype,
        )

    def detached(self) -> "Operation":
        return self.holding({name: tensor.detach() for name, tensor in self.tensors().items()})

    def outline(self) -> Callable[[Iterable[Tensor]], "Operation"]:
        """Holds none of its tensors, and makes the operation again from as many others."""
        blanks = dict.fromkeys(self.tensors())
        bare = self.holding(blanks)
        return lambda tensors: bare.holding(dict(zip(blanks, tensors, strict=False)))

    def batch(self) -> tuple[int, ...]:
        return batch_of(self.tensors().values())

    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return (*self.batch(), *self.reduction.shape(self))
