"""Turns the passes of a product's factors into passes of the product."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._inputs.extents import check_storage
from pairkit._kernels.passes import Pass
from pairkit._pairs.measures import Factor, Factors
from pairkit._pairs.operation import Points
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.terms import Profile

# Each pass holds a copy of the points, and each factor adds to the code of a GPU's kernel.
MOST_PASSES, MOST_FACTORS = 256, 64

# The passes that multiply in one walk over the pairs.
Chain = list[Pass]


def expanded(factors: Sequence[Sequence[Chain]]) -> list[Chain]:
    """Of a product of sums."""
    if (count := math.prod([len(factor) for factor in factors])) > MOST_PASSES:
        raise ValueError(
            f"kernel has a product of sums that expands to {count} passes over the pairs, and at most {MOST_PASSES} "
            "are accepted; terms of a sum share a pass only if they read the same distance"
        )
    return [[part for chain in choice for part in chain] for choice in itertools.product(*factors)]


def joined(chain: Chain) -> Pass:
    """The one pass that gives their product."""
    if len(chain) == 1:
        return chain[0]
    parts: list[Pass] = []
    for part in chain:
        places = [place for place, other in enumerate(parts) if _have_one_exponential(part, other)]
        if places:
            parts[places[0]] = _merged(parts[places[0]], part)
        else:
            parts.append(part)
        if len(parts) > MOST_FACTORS:
            raise ValueError(f"kernel has a product of {len(chain)} factors, and at most {MOST_FACTORS} are accepted")
    if len(parts) == 1:
        return parts[0]
    factors = [Factor(type(part.measure)(), part.x1.width, len(part.profile.terms)) for part in parts]
    is_weighted = any([part.measure.weights is not None for part in parts])  # noqa: C419
    weights = _beside([_weights(part) for part in parts], -1) if is_weighted else None
    terms = tuple([term for part in parts for term in part.profile.terms])
    profile = Profile(terms, _beside([part.profile.params for part in parts], -2))
    return Pass(*_side_by_side(parts), Factors(tuple(factors), weights=weights), profile)


def _have_one_exponential(first: Pass, second: Pass) -> bool:
    """Whether their product is the exponential of a sum over all their features."""
    terms = (*first.profile.terms, *second.profile.terms)
    is_alike = type(first.measure) is type(second.measure) and first.measure.is_additive
    return is_alike and len(terms) == 2 and terms[0].is_exponential and terms[1].is_exponential


def _merged(first: Pass, second: Pass) -> Pass:
    (scale, rate, _), (other_scale, other_rate, _) = [part.profile.params.unbind(-1) for part in (first, second)]
    has_same_points = first.x1.data is second.x1.data
    if has_same_points and first.measure.weights is None and second.measure.weights is None:
        params = torch.stack(torch.broadcast_tensors(scale * other_scale, rate + other_rate), -1)
        return Pass(first.x1, first.x2, first.measure, Profile(first.profile.terms, pad(params, (0, 1))))
    weights = [_weights(first) * rate.unsqueeze(-1), _weights(second) * other_rate.unsqueeze(-1)]
    measure = type(first.measure)(weights=weights[0] + weights[1] if has_same_points else _beside(weights, -1))
    profile = Profile(first.profile.terms, pad((scale * other_scale).unsqueeze(-1), (0, 2), value=1.0))
    x1, x2 = (first.x1, first.x2) if has_same_points else _side_by_side([first, second])
    return Pass(x1, x2, measure, profile)


def _weights(part: Pass) -> Tensor:
    weights = part.measure.weights
    return part.profile.params.new_ones(1, part.x1.width) if weights is None else weights


def _side_by_side(parts: Sequence[Pass]) -> tuple[Points, Points | None]:
    seconds = [part.x2.data for part in parts if part.x2 is not None]
    return Points(_beside([part.x1.data for part in parts], -1)), Points(_beside(seconds, -1)) if seconds else None


def _beside(matrices: Sequence[Tensor], dim: int) -> Tensor:
    check_storage(*matrices)
    batch = batch_of(matrices)
    # Under autocast, `cat` refuses the other half type.
    floats = [matrix.float() if matrix.itemsize < 4 else matrix for matrix in matrices]
    return torch.cat([matrix.expand(*batch, -1, -1) for matrix in floats] if batch else floats, dim)
