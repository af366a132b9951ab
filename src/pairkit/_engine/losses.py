"""Operations whose result is one number. Their gradients are found for an incoming one of 1 and then scaled, so that
forward can find them in its own pass over the pairs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from pairkit._backends import Backend
from pairkit._inputs.parameters import extremes
from pairkit._pairs.operation import Gradients, Operation

# In a row's gradient this large, a term that has underflowed does not count.
_SAFE = {torch.float32: 2.0**-60, torch.float64: 2.0**-900}


def is_loss(operation: Operation, serving: Backend, like_result: Tensor, differentiated: Iterable[Tensor]) -> bool:
    # A half would round twice.
    are_wide = all(tensor.dtype in _SAFE for tensor in differentiated)
    return are_wide and like_result.numel() == 1 and serving.sums_in_backward(operation)


def scale(gradients: Gradients, upstream: Tensor) -> bool:
    """In place. False if they must be found again with the incoming gradient, which may bring them into range."""
    factor = upstream.item()
    if factor == 1:
        return True
    for gradient in gradients.values():
        least, most = extremes(gradient.abs().amax(-1))
        if not math.isfinite(factor * most) or (abs(factor) > 1 and least < _SAFE[gradient.dtype]):
            return False
        gradient.mul_(factor)
    return True
