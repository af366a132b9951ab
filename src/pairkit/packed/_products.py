"""Factorises and inverts in place with torch's matrix products, a fixed number of them for each panel.

Updating a triangle would take a product for each of its panels, so these orders of work touch only rectangles.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pairkit.packed import _layout
from pairkit.packed._blocked import add_product, dense_factor, new_scratch


def add_outer(n: int, data: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds the lower triangle of left rightᵀ."""
    for begin, end, top, rest in _layout.panels(data, n):
        columns = right[..., begin:end, :].mT
        top.add_((left[..., begin:end, :] @ columns).tril_())
        add_product(rest, left[..., end:, :], columns)


def factorise(n: int, data: Tensor) -> None:
    """A = L, where L Lᵀ = A. Each panel takes the updates of all the columns before it at once."""
    scratch = new_scratch(n, data)
    for begin, end, top, rest in _layout.panels(data, n):
        columns = _narrowed(scratch, end - begin)[..., begin:, :]
        own, below = columns.tensor_split([end - begin], -2)
        own.copy_(top)
        below.copy_(rest)
        for _, block in _layout.rectangle(data, n, begin, n):
            add_product(columns, block, block[..., : end - begin, :].mT, -1)
        factor, solved = dense_factor(own), below.mT
        _layout.write_lower(top, factor)
        rest.copy_(solve_triangular(factor, solved, upper=False, out=solved).mT)


def invert(n: int, factor: Tensor) -> None:
    """L = (L Lᵀ)⁻¹, which is Mᵀ M for M = L⁻¹."""
    scratch = new_scratch(n, factor)
    _invert_triangle(n, factor, scratch)
    _square_triangle(n, factor, scratch)


def _invert_triangle(n: int, data: Tensor, scratch: Tensor) -> None:
    """L = L⁻¹, by forward substitution on the identity: a band of rows is finished, then taken from those below."""
    for begin, end, top, rest in _layout.panels(data, n):
        turned, below = _narrowed(scratch, end - begin).tensor_split([end], -2)
        band, stored = turned.mT, _layout.rectangle(data, n, begin, end)
        band[..., begin:].zero_().diagonal(0, -2, -1).fill_(1)
        for columns, block in stored:
            band[..., columns] = block
        solve_triangular(top, band, upper=False, out=band)
        for columns, block in stored:
            block.copy_(band[..., columns])
        _layout.write_lower(top, band[..., begin:])
        below.copy_(rest)
        rest.zero_()
        for columns, block in _layout.rectangle(data, n, end, n):
            add_product(block, below, band[..., columns], -1)


def _square_triangle(n: int, data: Tensor, scratch: Tensor) -> None:
    """M = Mᵀ M, from the top down, as a band of the result needs none of the rows above it."""
    for begin, end, top, rest in _layout.panels(data, n):
        turned, own = _narrowed(scratch, end - begin).tensor_split([begin], -2)
        own[..., : end - begin, :] = top.tril()
        own[..., end - begin :, :] = rest
        for columns, block in _layout.rectangle(data, n, begin, n):
            block[..., : end - begin, :] = torch.matmul(block.mT, own, out=turned[..., columns, :]).mT
        _layout.write_lower(top, own.mT @ own)


def _narrowed(scratch: Tensor, width: int) -> Tensor:
    """With no gaps between its rows, or torch's solver would work on a copy."""
    n = scratch.shape[-2]
    return scratch.flatten(-2)[..., : n * width].unflatten(-1, (n, width))
