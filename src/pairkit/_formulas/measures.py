"""How two points combine. Each formula is right at any scale, and so are its derivatives of every order.

A formula takes points that broadcast, the weights or None, and the job; it removes the last dimension. Where
a derivative does not exist, a `where` on both sides of the singular function makes it 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._formulas.job import Job


class Measure(NamedTuple):
    formula: Callable[[Tensor, Tensor, Tensor | None, Job], Tensor]
    # Whether a kernel's backward can read the result instead of computing it again.
    reuses_result: bool = False


def power(base: Tensor, exponent: float) -> Tensor:
    """base ** exponent for base >= 0, with no derivative at 0."""
    zero = base == 0
    return torch.where(zero, 0, torch.where(zero, 1, base) ** exponent)


def total(terms: Tensor, weights: Tensor | None) -> Tensor:
    return (terms if weights is None else terms * weights).sum(-1)


def _unit(vectors: Tensor) -> Tensor:
    """Each vector's largest magnitude, as a constant: a norm is homogeneous, so no derivative is lost."""
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    return torch.where((largest > 0) & (largest < torch.inf), largest, 1)


def exact_unit(vectors: Tensor) -> Tensor:
    """A power of two near `_unit`. Dividing by it rounds nothing, so equal distances stay equal."""
    # The logarithm of the largest floats rounds up, out of range.
    return _unit(vectors).log2().floor().clamp(max=1023 if vectors.dtype is torch.float64 else 127).exp2()


def _unit_vectors(points: Tensor, floor: float) -> Tensor:
    """points / max(‖points‖, floor)"""
    unit = _unit(points)
    scaled = points / unit
    norm = power(scaled.square().sum(-1, keepdim=True), 0.5)
    return scaled / (torch.where(norm * unit > floor, norm, torch.full_like(unit, floor) / unit) if floor else norm)


def corrected(value: Tensor, correct: Tensor) -> Tensor:
    """The correct value with the derivatives of `value`: removing rounding error is no reason to lose them."""
    return value - value.detach() + correct.detach()


def _euclidean(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    difference = x - y
    unit = exact_unit(difference)
    return unit.squeeze(-1) * power(total((difference / unit).square(), weights), 0.5)


def _squared(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    return total((x - y).square(), weights)


def _sqeuclidean(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    difference = x - y
    # Subnormal squares lose digits even when their sum is normal.
    unit = torch.where(_unit(difference) < torch.finfo(x.dtype).tiny ** 0.45, 2.0**-30, 1.0).to(x.dtype)
    return total((difference / unit).square(), weights) * unit.squeeze(-1).square()


def _minkowski(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    size = (x - y).abs()
    if job.p < 1:
        return power(total(power(size, job.p), weights), 1 / job.p)
    unit = _unit(size)
    # An even power is smooth at 0.
    terms = ((x - y) / unit) ** job.p if job.p % 2 == 0 else power(size / unit, job.p)
    return unit.squeeze(-1) * power(total(terms, weights), 1 / job.p)


def _inverse_minkowski(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    size = (x - y).abs()
    # The least difference has the largest term. If it is 0 or inf, it is the answer.
    least = size.detach().amin(-1, keepdim=True)
    is_settled = (least == 0) | (least == torch.inf)
    unit = torch.where(is_settled, 1, least)
    norm = unit * (torch.where(is_settled, 1, size / unit) ** job.p).sum(-1, keepdim=True) ** (1 / job.p)
    return torch.where(is_settled, least, norm).squeeze(-1)


def _nan_euclidean(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    present = ~(x.isnan() | y.isnan())
    count = present.sum(-1).to(x.dtype)
    partial = _euclidean(torch.where(present, x, 0), torch.where(present, y, 0), None, job)
    return torch.where(count == 0, torch.nan, partial * (x.shape[-1] / count.clamp(min=1)).sqrt())


def _cosine(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    distance = _squared(x, y, weights, job) / 2
    # Equal rows may have been normalised by sums in different orders, and must still be at distance 0.
    noise = 32 * torch.finfo(torch.promote_types(job.dtype, torch.float32)).eps ** 2
    return corrected(distance, torch.where(distance < noise, 0, distance.clamp(max=2)))


def _similarity(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    cosine = total(_unit_vectors(x, job.option) * _unit_vectors(y, job.option), weights)
    return corrected(cosine, cosine.clamp(-1, 1))


def _ratio(top: Tensor, bottom: Tensor, zero_by_zero: float = torch.nan) -> Tensor:
    """top / bottom for top >= 0, with no derivative where bottom is 0."""
    zero = bottom == 0
    return torch.where(zero, torch.where(top == 0, zero_by_zero, torch.inf), top / torch.where(zero, 1, bottom))


def _differing(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    # The sign is 0, and keeps the count in the autograd graph.
    return total(torch.where(x != y, 1, (x - y).sign()), weights)


def _hamming(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    count = _differing(x, y, weights, job)
    return count / x.shape[-1] if weights is None else _ratio(count, weights.sum(-1))


def _braycurtis(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    return _ratio(total((x - y).abs(), weights), total((x + y).abs(), weights))


def _canberra(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    sizes = x.abs() + y.abs()
    # The same less 1, in a form whose derivative does not cancel. Across zero it is a constant, and at zero has none.
    shifted = torch.where(x.sign() == y.sign(), -2 * _ratio(torch.minimum(x.abs(), y.abs()), sizes, 0.0), 0)
    return total(corrected(shifted, _ratio((x - y).abs(), sizes, 0.0)), weights)


def _jensenshannon(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    invalid = ((x < 0) | (y < 0)).any(-1)
    x, y = (torch.where(side <= 0, 0, side) for side in (x, y))
    both = torch.where(x + y == 0, 1, x + y)
    apart = sum(side * torch.where(side == 0, 1, 2 * side / both).log() for side in (x, y))
    # That sum cancels for close values. This form of it does not.
    skew = (x - y) / both
    is_close = skew.abs() < 0.5
    skew = torch.where(is_close, skew, 0)
    close = both * (skew * skew.atanh() + (-skew.square()).log1p() / 2)
    return torch.where(invalid, torch.inf, power(torch.where(is_close, close, apart).sum(-1) / 2, 0.5))


def _arc(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    sine = power(_squared(x, y, None, job), 0.5) / 2
    opposite = sine >= 1
    return torch.where(opposite, torch.pi, 2 * torch.where(opposite, 0, sine).asin())


def _of_table(finish: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Measure:
    """A function of the weights of the features that are 1 in both, in x only, in y only and in neither."""

    def formula(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
        # The sign changes no value, and makes the derivative 0.
        x, y = x.sign(), y.sign()
        return finish(*[total(left * right, weights) for left in (x, 1 - x) for right in (y, 1 - y)])

    return Measure(formula)


MEASURES = {
    "euclidean": Measure(_euclidean, reuses_result=True),
    "sqeuclidean": Measure(_sqeuclidean, reuses_result=True),
    # The same, for kernels, where overflow and underflow do no harm.
    "squared": Measure(_squared),
    "cityblock": Measure(lambda x, y, weights, job: total((x - y).abs(), weights)),
    "chebyshev": Measure(lambda x, y, weights, job: (x - y).abs().amax(-1), reuses_result=True),
    "minkowski": Measure(_minkowski),
    # For p < 0 and p = -inf, with no weights.
    "inverse_minkowski": Measure(_inverse_minkowski),
    "least": Measure(lambda x, y, weights, job: (x - y).abs().amin(-1)),
    "nan_euclidean": Measure(_nan_euclidean),
    "differing": Measure(_differing),
    "hamming": Measure(_hamming),
    "braycurtis": Measure(_braycurtis),
    "canberra": Measure(_canberra),
    # Of rows that sum to 1, with no weights. A negative coordinate puts its row at distance inf.
    "jensenshannon": Measure(_jensenshannon),
    # Of unit vectors; the arc takes no weights.
    "cosine": Measure(_cosine, reuses_result=True),
    "arc": Measure(_arc),
    # Of points whose coordinates are all 0 or 1.
    "dice": _of_table(lambda tt, tf, ft, ff: _ratio(tf + ft, 2 * tt + (tf + ft))),
    "jaccard": _of_table(lambda tt, tf, ft, ff: _ratio(tf + ft, tt + (tf + ft), 0.0)),
    "rogerstanimoto": _of_table(lambda tt, tf, ft, ff: _ratio(2 * (tf + ft), tt + ff + 2 * (tf + ft))),
    "russellrao": _of_table(lambda tt, tf, ft, ff: _ratio(tf + ft + ff, tt + (tf + ft + ff))),
    "sokalsneath": _of_table(lambda tt, tf, ft, ff: _ratio(2 * (tf + ft), tt + 2 * (tf + ft))),
    "yule": _of_table(lambda tt, tf, ft, ff: _ratio(2 * tf * ft, tt * ff + tf * ft, 0.0)),
    "dot": Measure(lambda x, y, weights, job: total(x * y, weights)),
    # Row by row only. The job's option is the floor of the norms.
    "similarity": Measure(_similarity),
}
