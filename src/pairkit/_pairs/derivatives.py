"""Derivatives of any order, as repeated vector-Jacobian products of an operation's formula.

A derivative is named by a tuple of bit masks, one per order. With no masks, the inputs are the operation's tensors
and the output is the result. Each further mask picks some of the inputs so far; its outputs are their gradients, and
its inputs are those so far followed by one cotangent per output so far.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

Masks: TypeAlias = tuple[int, ...]
Function: TypeAlias = Callable[..., tuple[Tensor, ...]]
PullBack: TypeAlias = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, ...]]


def _set_bits(mask: int) -> tuple[int, ...]:
    return tuple([index for index in range(mask.bit_length()) if mask >> index & 1])


# Small calls notice even this loop.
_FEW = tuple(map(_set_bits, range(64)))


def picked(mask: int) -> tuple[int, ...]:
    return _FEW[mask] if mask < len(_FEW) else _set_bits(mask)


def mask_of(flags: Sequence[bool]) -> int:
    mask = 0
    for flag in reversed(flags):
        mask += mask + flag
    return mask


def shaped_like_result(masks: Masks, tensors: int) -> tuple[list[bool], list[bool]]:
    """For each input and each output, whether it has the result's shape rather than one of the tensors'."""
    inputs, outputs = [False] * tensors, [True]
    for mask in masks:
        inputs, outputs = inputs + outputs, [inputs[index] for index in picked(mask)]
    return inputs, outputs


def differentiate(
    formula: Callable[[Sequence[Tensor]], Tensor], masks: Masks, inputs: Sequence[Tensor], pull_back: PullBack
) -> tuple[Tensor, ...]:
    if not masks:
        return (formula(inputs),)
    cotangent_count = masks[-2].bit_count() if len(masks) > 1 else 1
    indices = picked(masks[-1])

    def lower_order(*variables: Tensor) -> tuple[Tensor, ...]:
        earlier = list(inputs[:-cotangent_count])
        for index, variable in zip(indices, variables, strict=True):
            earlier[index] = variable
        return differentiate(formula, masks[:-1], earlier, pull_back)

    return pull_back(lower_order, [inputs[index] for index in indices], inputs[-cotangent_count:])
