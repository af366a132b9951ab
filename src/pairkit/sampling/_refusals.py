"""Finds out why a back end could not draw, which it does not say."""

import math
from typing import NoReturn

from torch import Tensor


def refuse_weights(name: str, weights: Tensor, count: int) -> NoReturn:
    for cause, mask in [("NaN", weights.isnan()), ("negative", weights < 0), ("infinite", weights.isinf())]:
        if mask.any():
            raise ValueError(f"{_first(name, mask)[1]} is {cause}; weights must be finite and non-negative")
    positive = (weights > 0).sum(-1)
    if not positive.all():
        raise ValueError(f"{_first(name, positive == 0)[1]} is all zero; at least one weight must be positive")
    _refuse_count(name, "non-zero weights", positive, count)


def refuse_logits(name: str, logits: Tensor, count: int) -> NoReturn:
    for cause, mask in [("NaN", logits.isnan()), ("+inf", logits == math.inf)]:
        if mask.any():
            raise ValueError(f"{_first(name, mask)[1]} is {cause}; logits must be finite or -inf")
    finite = logits.isfinite().sum(-1)
    if not finite.all():
        raise ValueError(f"{_first(name, finite == 0)[1]} is all -inf; at least one logit must be finite")
    _refuse_count(name, "finite logits", finite, count)


def _refuse_count(name: str, kind: str, possible: Tensor, count: int) -> NoReturn:
    index, row = _first(name, possible < count)
    raise ValueError(
        f"cannot make {count} draws without replacement: the number of {kind} in {row} is {int(possible[index])}"
    )


def _first(name: str, mask: Tensor) -> tuple[tuple[int, ...], str]:
    index = tuple(mask.nonzero()[0].tolist())
    return index, f"{name}{list(index)}" if index else name
