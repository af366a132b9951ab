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


def unit_vectors(points: Tensor, floor: float = 0.0) -> Tensor:
    """points / max(‖points‖, floor)"""
    unit = _unit(points)
    scaled = points / unit
    norm = power(scaled.square().sum(-1, keepdim=True), 0.5)
    return scaled / (torch.where(norm * unit > floor, norm, torch.full_like(unit, floor) / unit) if floor else norm)


def _corrected(value: Tensor, correct: Tensor) -> Tensor:
    """The correct value with the derivatives of `value`: removing rounding error is no reason to lose them."""
    return value - value.detach() + correct.detach()


def _euclidean(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    difference = x - y
    unit = _unit(difference)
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
    return unit.squeeze(-1) * power(total(power(size / unit, job.p), weights), 1 / job.p)


def _cosine(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    distance = _squared(x, y, weights, job) / 2
    # Equal rows may have been normalised by sums in different orders, and must still be at distance 0.
    noise = 32 * torch.finfo(torch.promote_types(job.dtype, torch.float32)).eps ** 2
    return _corrected(distance, torch.where(distance < noise, 0, distance.clamp(max=2)))


def _similarity(x: Tensor, y: Tensor, weights: Tensor | None, job: Job) -> Tensor:
    cosine = total(unit_vectors(x, job.option) * unit_vectors(y, job.option), weights)
    return _corrected(cosine, cosine.clamp(-1, 1))


MEASURES = {
    "euclidean": Measure(_euclidean, reuses_result=True),
    "sqeuclidean": Measure(_sqeuclidean),
    # The same, for kernels, where overflow and underflow do no harm.
    "squared": Measure(_squared),
    "cityblock": Measure(lambda x, y, weights, job: total((x - y).abs(), weights)),
    "chebyshev": Measure(lambda x, y, weights, job: (x - y).abs().amax(-1), reuses_result=True),
    "minkowski": Measure(_minkowski),
    # The sign is 0, and keeps the count in the autograd graph.
    "differing": Measure(lambda x, y, weights, job: total(torch.where(x != y, 1, (x - y).sign()), weights)),
    # Of unit vectors.
    "cosine": Measure(_cosine),
    "dot": Measure(lambda x, y, weights, job: total(x * y, weights)),
    # Row by row only. The job's option is the floor of the norms.
    "similarity": Measure(_similarity),
}
