"""What a kernel is compiled for, and the choice of it for an operation."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from pairkit._backends.triton.code import Code
from pairkit._backends.triton.measures import MEASURES, MeasureCode, measure_code
from pairkit._backends.triton.terms import TermCode, term_code
from pairkit._pairs.operation import Operation
from pairkit._pairs.terms import Form


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    # Of a matrix product: the length of each step, and how many steps are loaded ahead.
    depth: int = 0
    stages: int = 1
    # For each thread. Left to choose, the assembler spills to stay within 128.
    registers: int = 255


# In a tile of one warp each thread holds whole columns, so a sum over the partners needs no exchange between threads.
TILES = {
    "distance": Tile(8, 128, 1),
    "kernel": Tile(8, 128, 1),
    "costly": Tile(8, 64, 1),
    "product": Tile(16, 64, 2),
    "nearest": Tile(8, 64, 1),
    "held gradient": Tile(8, 64, 1),
    "gradient": Tile(8, 64, 1),
    "factors": Tile(32, 64, 4),
    "expanded": Tile(64, 64, 4, 64, 3),
    # Own points by features. A step takes the rows of "factors".
    "contraction": Tile(128, 128, 8, stages=3),
    # Features by own points.
    "differences": Tile(8, 128, 1),
    # Queries by candidates.
    "screen": Tile(128, 128, 8, 128, 2),
    # Pairs, by the lanes that share one pair's features.
    "paired": Tile(16, 32, 4),
    "narrow paired": Tile(128, 4, 4),
    # The last choice, by the rows of its set.
    "farthest": Tile(1, 1024, 8),
    "short farthest": Tile(1, 128, 1),
}
# Features that are summed before their sum joins a compensated total. Each can cost half an eps.
BLOCK = 32
# Points of up to this many bytes stay in registers, and each such width compiles anew.
HELD_BYTES = 64
# The widths that int8 products take. Beyond them integer sums could overflow.
WIDTHS = range(32, 2**15 + 1)
# Multiply-adds from which matrix products repay their extra launches, and the rows that each side must have.
PRODUCT_WORK, PRODUCT_ROWS = 2**29, 64
# Pairs that are stored at a time, in a block whose sides are multiples of this, and so of every tile's.
STORED, ROUND = 2**26, 128


class FactorCode(Code):
    """As `measures.Factor`."""

    measure: MeasureCode
    width: int
    terms: int


class Spec(Code):
    """Sizes other than a product's widths, and the parameters of the measure and the terms, stay run-time values."""

    measure: MeasureCode
    terms: tuple[TermCode, ...]
    form: Form
    dtype: Any  # that is computed in
    index: Any  # the type of row numbers
    weighted: bool
    constant: float  # the measure's
    block: int  # features in a block of the sum, or 0 if one block holds them all
    rows: int
    columns: int
    warps: int
    depth: int
    stages: int
    registers: int
    factors: tuple[FactorCode, ...] = ()  # if it is for a product
    # If it is for one factor of a product: the features that it reads, and where its terms begin among all.
    start: int = 0
    stop: int = 0  # or 0 if it reads to the end
    first_term: int = 0
    held: int = 0  # the width, if the points stay in registers
    unroll: int = 1  # of loops over the features
    lanes: int = 1  # that share one pair's features
    expands: bool = False
    shifted: bool = False  # whether a number is added to each difference
    # Whether products may fuse with sums. If not, the source fixes each rounding, and two kernels agree on a pair.
    fuses: bool = False

    @functools.cache  # noqa: B019  # each is kept in any case
    def but(self, **changes: Any) -> "Spec":
        return _spec(*{**{field.name: getattr(self, field.name) for field in _FIELDS}, **changes}.values())

    @functools.cached_property
    def parts(self) -> tuple["Spec", ...]:
        """One for each factor. Whatever is no product is its own only factor."""
        parts, start, first_term = [], 0, 0
        for factor in self.factors:
            stop, terms = start + factor.width, self.terms[first_term : first_term + factor.terms]
            own = self.but(measure=factor.measure, terms=terms, block=_block(factor.width), factors=())
            parts.append(own.but(start=start, stop=stop, first_term=first_term))
            start, first_term = stop, first_term + factor.terms
        return tuple(parts) or (self,)

    @property
    def held_stop(self) -> int:
        """Where its features end among those in registers."""
        return self.stop or self.held

    @property
    def multiplies_centred(self) -> bool:
        """Whether it needs each factor's plain values as well as its centred ones."""
        return self.form == "centred" and len(self.factors) > 1

    @property
    def uncentred(self) -> "Spec":
        return self.but(form="value")

    @property
    def rare(self) -> "Spec":
        """For a pass that is seldom taken, whose code should be short."""
        return self.but(held=0, unroll=1, expands=False)

    @property
    def listed(self) -> "Spec":
        """For one pair of each own point, with lanes along the features."""
        return self.rare.but(rows=self.columns, columns=16, lanes=16, block=BLOCK // 2)


_FIELDS = dataclasses.fields(Spec)
# Equal ones are the same object, which Triton finds quickly.
_spec, _factor_code = functools.cache(Spec), functools.cache(FactorCode)


def _block(width: int) -> int:
    return BLOCK if width > BLOCK else 0


def points_dtype(operation: Operation) -> torch.dtype:
    """The wider of the points' types, and at least float32."""
    return torch.float64 if torch.float64 in (operation.x1.data.dtype, operation.second.data.dtype) else torch.float32


def computing_dtype(operation: Operation) -> torch.dtype:
    return torch.float64 if measure_code(operation).needs_float64(operation.measure) else points_dtype(operation)


def specify(operation: Operation, tile: str) -> Spec:
    """With a plain loop over the features."""
    code, dtype = measure_code(operation), computing_dtype(operation)
    terms = () if operation.profile is None else operation.profile.terms
    return _spec(
        code,
        tuple([term_code(term, torch.finfo(dtype).eps) for term in terms]),
        operation.reduction.form,
        tl.float64 if dtype is torch.float64 else tl.float32,
        tl.int32 if max(operation.x1.count, operation.second.count) < 2**30 else tl.int64,
        operation.measure.weights is not None,
        getattr(operation.measure, code.constant) if code.constant else 0.0,
        _block(operation.x1.width),
        *TILES[tile],
        tuple([_factor_code(MEASURES[type(one.measure)], one.width, one.terms) for one in operation.measure.parts()]),
    )


def direct(operation: Operation, tile: str) -> Spec:
    """For tiles of differences."""
    terms = () if operation.profile is None else operation.profile.terms
    if measure_code(operation).costly or len(terms) > 2:
        spec = specify(operation, "costly")
        return spec.but(columns=min(spec.columns, TILES[tile].columns), rows=max(spec.rows, TILES[tile].rows))
    spec = specify(operation, tile)
    if spec.dtype == tl.float64:
        spec = spec.but(columns=min(spec.columns, TILES["costly"].columns))
    return unrolled(operation, spec)


def unrolled(operation: Operation, spec: Spec) -> Spec:
    return spec.but(held=operation.x1.width) if is_held(operation) else spec.but(unroll=4)


def expanded(operation: Operation) -> Spec:
    return specify(operation, "expanded").but(expands=True, unroll=4)


def suits_expansion(operation: Operation) -> bool:
    return operation.x1.width in WIDTHS and suits_products(operation)


def is_held(operation: Operation) -> bool:
    return operation.x1.width * computing_dtype(operation).itemsize <= HELD_BYTES


def suits_products(operation: Operation) -> bool:
    """Whether it measures enough float32 points by their squared differences, on a chip with the tensor cores."""
    (n, d), m = operation.x1.data.shape[-2:], operation.second.count
    if min(n, m) < PRODUCT_ROWS or measure_code(operation).radial is None:
        return False
    entries, weights = math.prod(operation.batch()), operation.measure.weights
    # The digits of a set that entries share are made once, unless their centre or weights differ.
    are_shared = entries in [points.data.shape[:-2].numel() for points in (operation.x1, operation.second)]
    are_shared &= weights is None or weights.numel() == d
    return (
        entries * n * m * d >= PRODUCT_WORK
        and computing_dtype(operation) is torch.float32
        and generation(operation.x1.data.device) >= 8
        and (are_shared or is_affordable(entries * max(n, m) * d, operation))
    )


def is_affordable(elements: int, operation: Operation) -> bool:
    """Whether scratch of this size is small, or in proportion to the points."""
    return elements <= max(STORED, 2 * operation.x1.data.numel(), 2 * operation.second.data.numel())


@functools.cache
def generation(device: torch.device) -> int:
    """The major compute capability. The interpreter can do all that an H100 can."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9
