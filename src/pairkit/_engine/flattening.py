"""An operation as the text and numbers that an operator can take. Exported programs store them.

The text lists the pair set, the measure, the reduction and the terms, each as its name and then the names of its
settings: "all; minkowski p; dense centred". The numbers are those settings, in the same order. Each factor
of a product adds " | " and its measure's name to the text, and its width and its count of terms to the numbers.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from pairkit._pairs.measures import Factor, Factors, Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit._pairs.record import Record
from pairkit._pairs.terms import Profile, Term

Family = TypeVar("Family", bound=Record)


def flattened(operation: Operation) -> tuple[str, list[float]]:
    terms = () if operation.profile is None else operation.profile.terms
    records: list[Record] = [operation.pairs, operation.measure, operation.reduction, *terms]
    text = "; ".join([" ".join([record.name, *record.settings]) for record in records])
    numbers = [float(getattr(record, field)) for record in records for field in record.settings]
    for factor in operation.measure.parts():
        text, numbers = f"{text} | {factor.measure.name}", [*numbers, float(factor.width), float(factor.terms)]
    return text, numbers


def unflattened(text: str, settings: Iterable[float], tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Operation:
    records, *factors = text.split(" | ")
    pairs, measure, reduction, *terms = records.split("; ")
    numbers = iter(settings)
    operation = Operation(
        x1=Points(tensors["x1"]),
        x2=Points(tensors["x2"]) if "x2" in tensors else None,
        pairs=_record(PairSet, pairs, numbers, tensors),
        measure=_record(Measure, measure, numbers, tensors),
        reduction=_record(Reduction, reduction, numbers, tensors),
        profile=Profile(tuple([_record(Term, t, numbers, {}) for t in terms]), tensors["params"]) if terms else None,
        dtype=dtype,
    )
    if factors:
        parts = [Factor(Measure.named(name)(), int(next(numbers)), int(next(numbers))) for name in factors]
        operation.measure = Factors(tuple(parts), weights=operation.measure.weights)
    return operation


def _record(family: type[Family], text: str, numbers: Iterator[float], tensors: Mapping[str, Tensor]) -> Family:
    name, *fields = text.split()
    kind = family.named(name)
    held = {field: tensors[field] for field in kind.tensor_fields if field in tensors}
    return kind(**held, **{field: kind.settings[field](next(numbers)) for field in fields})
