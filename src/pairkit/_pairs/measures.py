"""How two points combine. Each formula is right at any scale, and so are its derivatives of every order."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor

from pairkit._pairs.arithmetic import corrected, exact_unit, power, ratio, total, unit_of
from pairkit._pairs.record import Record
from pairkit._pairs.sums import spread, summed

# Equal rows may have been normalised by sums in different orders, and must still be at distance 0.
_COSINE_FLOORS = {dtype: 32 * torch.finfo(dtype).eps ** 2 for dtype in (torch.float32, torch.float64)}


class Measure(Record):
    # (..., 1, d): multiplies each feature's term.
    weights: Tensor | None = field(default=None, kw_only=True)

    # Whether a back end's backward can read the result instead of computing it again.
    reuses_result: ClassVar[bool] = False
    # Whether its terms are squared differences, so that a weight is the inverse square of a lengthscale.
    sums_squares: ClassVar[bool] = False
    # Whether the largest difference sets its scale, whatever that feature's weight.
    scaled_by_largest: ClassVar[bool] = False
    # If not, a weight only says whether its feature counts.
    weighs: ClassVar[bool] = True
    # For kernels: whether it depends on x - y alone, and the power by which it grows with the points' scale, if any.
    is_stationary: ClassVar[bool] = True
    degree: ClassVar[int] = 0
    # Whether it is a plain sum over the features.
    is_additive: ClassVar[bool] = False
    # The measure of which it is the square, if any.
    root: ClassVar["type[Measure] | None"] = None

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """Takes points and weights that broadcast, and removes the last dimension."""
        raise NotImplementedError

    def for_points_of(self, dtype: torch.dtype) -> Self:
        """The measure of points that were prepared in this type."""
        return self

    def parts(self) -> tuple["Factor", ...]:
        """If it stands for several measures, which then have the formulas."""
        return ()


@dataclass(frozen=True)
class Factor:
    measure: Measure  # with no settings and no weights
    width: int  # of the run of features that it reads
    terms: int  # how many of the profile's terms read it


class Factors(Measure, name="factors"):
    """For a product of kernels. The factors share out the features and the terms, in order, and their sums multiply."""

    factors: tuple[Factor, ...] = ()

    is_stationary = False

    def parts(self) -> tuple[Factor, ...]:
        return self.factors


class Euclidean(Measure, name="euclidean"):
    reuses_result = sums_squares = True
    degree = 1

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        difference = x - y
        unit = exact_unit(difference)
        return unit.squeeze(-1) * power(total((difference / unit).square(), weights), 0.5)


class SquaredEuclidean(Measure, name="sqeuclidean"):
    reuses_result = sums_squares = True
    degree = 2

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        difference = x - y
        # Subnormal squares lose digits even when their sum is normal.
        unit = torch.where(unit_of(difference) < torch.finfo(x.dtype).tiny ** 0.45, 2.0**-30, 1.0).to(x.dtype)
        return total((difference / unit).square(), weights) * unit.squeeze(-1).square()


class Squared(Measure, name="squared"):
    """The same, for kernels, where overflow and underflow do no harm."""

    sums_squares = is_additive = True
    degree = 2
    root = Euclidean

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return total((x - y).square(), weights)


class NanEuclidean(Measure, name="nan_euclidean"):
    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        present = ~(x.isnan() | y.isnan())
        count = present.sum(-1).to(x.dtype)
        partial = Euclidean().formula(torch.where(present, x, 0), torch.where(present, y, 0), None)
        return torch.where(count == 0, torch.nan, partial * (x.shape[-1] / count.clamp(min=1)).sqrt())


class Cosine(Measure, name="cosine"):
    """Of unit vectors."""

    floor: float = 0.0  # below which a distance is 0

    reuses_result = sums_squares = True

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        distance = total((x - y).square(), weights) / 2
        return corrected(distance, torch.where(distance < self.floor, 0, distance.clamp(max=2)))

    def for_points_of(self, dtype: torch.dtype) -> Self:
        return type(self)(_COSINE_FLOORS[dtype], weights=self.weights)


class CosineOfRows(Measure, name="cosine_of_rows"):
    """The same of any rows, with no weights. It spares a search the copy of the points."""

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return Cosine(_COSINE_FLOORS[x.dtype]).formula(self._directions(x), self._directions(y), None)

    @staticmethod
    def _directions(points: Tensor) -> Tensor:
        scaled = points / exact_unit(points)
        return scaled / spread(summed(scaled.square(), keepdim=True).sqrt(), scaled)


class Arc(Measure, name="arc"):
    """The angle between unit vectors, with no weights."""

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        sine = power((x - y).square().sum(-1), 0.5) / 2
        opposite = sine >= 1
        return torch.where(opposite, torch.pi, 2 * torch.where(opposite, 0, sine).asin())


class Split(Measure):
    """Of points that need more digits than their device has: rounded coordinates, then what rounding took from each."""

    @staticmethod
    def length(parts: Tensor) -> Tensor:
        """Of a sum or a difference of two such points."""
        rounded, rest = parts.chunk(2, -1)
        return Euclidean().formula(rounded, -rest, None)


class SplitEuclidean(Split, name="split_euclidean"):
    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return self.length(x - y)


class SplitArc(Split, name="split_arc"):
    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        # An arcsine would lose half its digits near antipodes.
        return 2 * torch.atan2(self.length(x - y), self.length(x + y))


class Cityblock(Measure, name="cityblock"):
    is_additive = True
    degree = 1

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return total((x - y).abs(), weights)


class Chebyshev(Measure, name="chebyshev"):
    reuses_result = scaled_by_largest = True
    weighs = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return (x - y).abs().amax(-1)


class Minkowski(Measure, name="minkowski"):
    p: float  # finite and above 0

    scaled_by_largest = True

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        size = (x - y).abs()
        if self.p < 1:
            return power(total(power(size, self.p), weights), 1 / self.p)
        unit = unit_of(size)
        # An even power is smooth at 0.
        terms = ((x - y) / unit) ** self.p if self.p % 2 == 0 else power(size / unit, self.p)
        return unit.squeeze(-1) * power(total(terms, weights), 1 / self.p)


class InverseMinkowski(Measure, name="inverse_minkowski"):
    """With no weights."""

    p: float  # finite and below 0

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        size = (x - y).abs()
        # The least difference has the largest term. If it is 0 or inf, it is the answer.
        least = size.detach().amin(-1, keepdim=True)
        is_settled = (least == 0) | (least == torch.inf)
        unit = torch.where(is_settled, 1, least)
        norm = unit * summed(torch.where(is_settled, 1, size / unit) ** self.p, keepdim=True) ** (1 / self.p)
        return torch.where(is_settled, least, norm).squeeze(-1)


class Least(Measure, name="least"):
    """p = -inf, with no weights."""

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return (x - y).abs().amin(-1)


class Differing(Measure, name="differing"):
    """p = 0."""

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        # The sign is 0, and keeps the count in the autograd graph.
        return total(torch.where(x != y, 1, (x - y).sign()), weights)


class Hamming(Measure, name="hamming"):
    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        count = Differing().formula(x, y, weights)
        return count / x.shape[-1] if weights is None else ratio(count, summed(weights))


class BitHamming(Measure, name="bit_hamming"):
    """The number of bits that differ between rows of bytes, with no weights."""

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        bits = x.to(torch.uint8) ^ y.to(torch.uint8)
        pairs = bits - (bits >> 1 & 0x55)
        nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
        return ((nibbles & 0x0F) + (nibbles >> 4)).sum(-1).to(x.dtype)


class BrayCurtis(Measure, name="braycurtis"):
    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return ratio(total((x - y).abs(), weights), total((x + y).abs(), weights))


class Canberra(Measure, name="canberra"):
    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        sizes = x.abs() + y.abs()
        # The same less 1, in a form whose derivative does not cancel. Across zero it is constant, and at zero has none.
        shifted = torch.where(x.sign() == y.sign(), -2 * ratio(torch.minimum(x.abs(), y.abs()), sizes, 0.0), 0)
        return total(corrected(shifted, ratio((x - y).abs(), sizes, 0.0)), weights)


class JensenShannon(Measure, name="jensenshannon"):
    """Of rows that sum to 1, with no weights. A negative coordinate puts its row at distance inf."""

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        invalid = ((x < 0) | (y < 0)).any(-1)
        x, y = (torch.where(side <= 0, 0, side) for side in (x, y))
        both = torch.where(x + y == 0, 1, x + y)
        apart = sum(side * torch.where(side == 0, 1, 2 * side / both).log() for side in (x, y))
        # That sum cancels for close values. This form of it does not.
        skew = (x - y) / both
        is_close = skew.abs() < 0.5
        skew = torch.where(is_close, skew, 0)
        close = both * (skew * skew.atanh() + (-skew.square()).log1p() / 2)
        return torch.where(invalid, torch.inf, power(summed(torch.where(is_close, close, apart)) / 2, 0.5))


class Dot(Measure, name="dot"):
    is_stationary = False
    degree = 2

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return total(x * y, weights)


class NegativeDot(Measure, name="negative_dot"):
    """With no weights."""

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        # Unlike a negation, this gives no -0.
        return 0 - summed(x * y)


class Similarity(Measure, name="similarity"):
    """The cosine of the angle. Only the formula takes other pairs than row-wise ones."""

    floor: float  # of the norms

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        cosine = total(self._unit_vectors(x) * self._unit_vectors(y), weights)
        return corrected(cosine, cosine.clamp(-1, 1))

    def _unit_vectors(self, points: Tensor) -> Tensor:
        unit, floor = unit_of(points), self.floor
        scaled = points / unit
        norm = power(summed(scaled.square(), keepdim=True), 0.5)
        if floor:
            norm = torch.where(norm * unit > floor, norm, torch.full_like(unit, floor) / unit)
        return scaled / spread(norm, scaled)


class Boolean(Measure):
    """Any value but 0 is true. With weights, the back ends take only 0 and 1."""

    is_stationary = False

    def formula(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        # The sign is 0, and keeps the result in the autograd graph.
        x, y = torch.where(x != 0, 1, x.sign()), torch.where(y != 0, 1, y.sign())
        return self.of_table(*[total(left * right, weights) for left in (x, 1 - x) for right in (y, 1 - y)])

    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        """Takes the weights of the features that are 1 in both, in x only, in y only and in neither."""
        raise NotImplementedError


class Matching(Boolean, name="matching"):
    """`Hamming`, of truth values."""

    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(tf + ft, tt + ff + (tf + ft))


class Dice(Boolean, name="dice"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(tf + ft, 2 * tt + (tf + ft))


class Jaccard(Boolean, name="jaccard"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(tf + ft, tt + (tf + ft), 0.0)


class RogersTanimoto(Boolean, name="rogerstanimoto"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(2 * (tf + ft), tt + ff + 2 * (tf + ft))


class RussellRao(Boolean, name="russellrao"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(tf + ft + ff, tt + (tf + ft + ff))


class SokalSneath(Boolean, name="sokalsneath"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(2 * (tf + ft), tt + 2 * (tf + ft))


class Yule(Boolean, name="yule"):
    def of_table(self, tt: Tensor, tf: Tensor, ft: Tensor, ff: Tensor) -> Tensor:
        return ratio(2 * tf * ft, tt * ff + tf * ft, 0.0)
