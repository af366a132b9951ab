"""Long sums that keep their bounds in float32, in whatever order a device adds.

Without float64 each is a tree of short sums, whose error grows with the logarithm of its length. With float64 each is
torch's own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit._dispatch.floats import float64_device, widest

# The most terms that the device is given to add.
_CHAIN = 8


def summed(terms: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    if widest(terms) is torch.float64:
        return terms.sum(dim, keepdim)
    terms = terms.movedim(dim, -1)
    while (size := terms.shape[-1]) > _CHAIN:
        groups = (size + _CHAIN - 1) // _CHAIN
        if size % _CHAIN:
            terms = torch.cat([terms, terms.new_zeros(*terms.shape[:-1], groups * _CHAIN - size)], -1)
        terms = terms.unflatten(-1, (_CHAIN, groups)).sum(-2)
    return terms.movedim(-1, dim).sum(dim, keepdim)


def sums_by_owner(terms: Tensor, owners: Tensor, count: int) -> Tensor:
    """(..., count, c) from (..., rows, c), in the widest float. The rows whose owner is `count` are left out."""
    if terms.dtype is not torch.float64:
        return _in_turn(terms, owners, count)
    # Rounded to the last place of a number above all its owner's partial sums, the leading parts add up exactly.
    fixed = terms.detach()
    above = torch.nn.functional.pad(4 * _in_turn(fixed.abs(), owners, count), (0, 0, 0, 1)).index_select(-2, owners)
    leading = ((fixed + above) - above).nan_to_num(0.0, 0.0, 0.0)
    return _in_turn(leading, owners, count) + _in_turn(terms - leading, owners, count)


def _in_turn(terms: Tensor, owners: Tensor, count: int) -> Tensor:
    wide = terms.movedim(-2, 0).to(float64_device(terms)).double()
    # Unlike index_add, this adds in a fixed order on CUDA too.
    sums = wide.new_zeros(count + 1, *wide.shape[1:]).index_put((owners.to(wide.device),), wide, accumulate=True)
    return sums[:-1].movedim(0, -2).to(widest(terms)).to(terms.device)


def spread(tensor: Tensor, *others: Tensor) -> Tensor:
    """The tensor, ready to broadcast with the others. Backward sums over a broadcast, so that is a tree too."""
    if widest(tensor) is torch.float64 or not tensor.requires_grad:
        return tensor
    shape: Sequence[int] = torch.broadcast_tensors(tensor, *others)[0].shape
    tensor = tensor[(None,) * (len(shape) - tensor.ndim)]
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            tensor = _repeated(tensor.movedim(dim, 0), size).movedim(0, dim)
    return tensor


def _repeated(row: Tensor, count: int) -> Tensor:
    if count <= _CHAIN:
        return row.expand(count, *row.shape[1:])
    fewer = _repeated(row, (count + _CHAIN - 1) // _CHAIN)
    return fewer.expand(_CHAIN, *fewer.shape).flatten(0, 1)[:count]


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. Without float64 it is no matrix product, whose precision autocast or a setting could lower."""
    if widest(left) is torch.float64:
        return left @ right
    rows = left.unsqueeze(-1)
    parts = [columns.unsqueeze(-3) for columns in right.split(_CHAIN, -1)]
    return torch.cat([summed(rows * part, -2) for part in parts], -1)


def rounding_error(first: Tensor, second: Tensor, total: Tensor) -> Tensor:
    """What `total`, their rounded sum, lacks. It is a constant, and 0 where the sum is not finite."""
    first, second, total = first.detach(), second.detach(), total.detach()
    of_second = total - first
    return ((first - (total - of_second)) + (second - of_second)).nan_to_num(0.0, 0.0, 0.0)
