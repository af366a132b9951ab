"""Whole operations on packed data, none of which builds the dense matrix unless that is its result.

They take plain tensors with equal batch dimensions, and know nothing of autograd.
"""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._pairs.shapes import condensed_start
from pairkit.packed import _blocked, _layout, _products, _updates

CURES = "Add more noise to its diagonal, or use float64; and check that the inputs hold no NaN or inf"


class NotPositiveDefinite(torch.linalg.LinAlgError):  # type: ignore[name-defined,misc]
    failed: Tensor  # which entries of the batch


def _flat(tensor: Tensor, rank: int) -> Tensor:
    """With at most one batch dimension. For a contiguous tensor it is a view."""
    count, core = math.prod(tensor.shape[:-rank]), tensor.shape[-rank:]
    return tensor.reshape(core) if count == 1 else tensor.reshape(count, *core)


def _method(data: Tensor) -> ModuleType:
    return _updates if _backends.choose(data) == "cpu" else _products


def copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def pack(n: int, square: Tensor) -> Tensor:
    data = square.new_empty(*square.shape[:-2], _layout.length(n))
    for panel in _layout.panels(data, n):
        panel.write(square[..., panel.begin :, panel.begin : panel.end])
    return data


def unpack(n: int, data: Tensor, symmetric: bool) -> Tensor:
    square = data.new_empty(*data.shape[:-1], n, n)
    for begin, end, top, rest in _layout.panels(data, n):
        square[..., begin:end, begin:end] = _layout.mirrored(top) if symmetric else top.tril()
        square[..., end:, begin:end] = rest
        square[..., begin:end, end:] = rest.mT if symmetric else 0
    return square


def _condensed_run(n: int, panel: _layout.Panel) -> slice:
    """The panel's part of the condensed order: the entries of its transpose above the diagonal."""
    return slice(condensed_start(n, panel.begin), condensed_start(n, panel.end))


def from_condensed(n: int, condensed: Tensor, diagonal: Tensor) -> Tensor:
    data = condensed.new_empty(*condensed.shape[:-1], _layout.length(n))
    for panel in _layout.panels(data, n):
        rows = data.new_empty(*data.shape[:-1], panel.end - panel.begin, n - panel.begin)
        held = rows.new_ones(rows.shape[-2:], dtype=torch.bool).triu_(1)
        rows.masked_scatter_(held, condensed[..., _condensed_run(n, panel)])
        rows.diagonal(0, -2, -1).copy_(diagonal[..., panel.begin : panel.end])
        panel.write(rows.mT)
    return data


def to_condensed(n: int, data: Tensor) -> Tensor:
    condensed = data.new_empty(*data.shape[:-1], _layout.length(n) - n)
    for panel in _layout.panels(data, n):
        # Indexing by a mask would wait for a device to count its entries.
        i, j = torch.triu_indices(panel.end - panel.begin, n - panel.begin, 1, device=data.device)
        condensed[..., _condensed_run(n, panel)] = torch.cat([panel.top.mT, panel.rest.mT], -1)[..., i, j]
    return condensed


def product(n: int, data: Tensor, b: Tensor) -> Tensor:
    result = b.new_zeros(b.shape)
    total, b = _flat(result, 2), _flat(b, 2)
    for begin, end, top, rest in _layout.panels(_flat(data, 1), n):
        _blocked.add_product(total[..., begin:end, :], _layout.mirrored(top), b[..., begin:end, :])
        _blocked.add_product(total[..., begin:end, :], rest.mT, b[..., end:, :])
        _blocked.add_product(total[..., end:, :], rest, b[..., begin:end, :])
    return result


def add_outer(n: int, data: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds the lower triangle of left rightᵀ, in place."""
    _method(data).add_outer(n, _flat(data, 1), _flat(left, 2), _flat(right, 2))
    return data


def factorise(n: int, data: Tensor) -> Tensor:
    """In place."""
    _method(data).factorise(n, _flat(data, 1))
    check_pivots(_layout.diagonal(data, n))
    return data


def check_pivots(diagonal: Tensor) -> None:
    """Takes a factor's diagonal."""
    positive = diagonal > 0
    if positive.all():
        return
    *entry, row = (~positive).nonzero()[0].tolist()
    error = NotPositiveDefinite(
        f"the matrix{f' at batch index {tuple(entry)}' if entry else ''} is not positive definite: "
        f"its leading minor of order {row + 1} is not. {CURES}"
    )
    error.failed = ~positive.all(-1)
    raise error


def _substituted(n: int, factor: Tensor, b: Tensor, *sweeps: Callable[[int, Tensor, Tensor], None]) -> Tensor:
    result = copied(b)
    for sweep in sweeps:
        sweep(n, _flat(factor, 1), _flat(result, 2))
    return result


def solve(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return _substituted(n, factor, b, _blocked.solve_lower, _blocked.solve_upper)


def solve_lower(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return _substituted(n, factor, b, _blocked.solve_lower)


def solve_upper(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return _substituted(n, factor, b, _blocked.solve_upper)


def quadratic(n: int, factor: Tensor, b: Tensor) -> Tensor:
    """The diagonal of bᵀ A⁻¹ b, as one row."""
    # Column by column, it is a tenth faster.
    solved = copied(b.mT).mT
    _blocked.solve_lower(n, _flat(factor, 1), _flat(solved, 2))
    return solved.square_().sum(-2, keepdim=True)


def logdet(n: int, factor: Tensor) -> Tensor:
    return 2 * _layout.diagonal(factor, n).log().sum(-1)


def invert(n: int, factor: Tensor) -> Tensor:
    """In place."""
    _method(factor).invert(n, _flat(factor, 1))
    return factor


def sandwich(n: int, outer: Tensor, inner: Tensor) -> Tensor:
    """outer inner outer, all three symmetric."""
    result, panels = outer.new_empty(outer.shape), _layout.panels(outer, n)
    for index, (source, target) in enumerate(zip(panels, _layout.panels(result, n), strict=True)):
        above = [panel.rows(source.begin, source.end).mT for panel in panels[:index]]
        columns = torch.cat([*above, _layout.mirrored(source.top), source.rest], -2)
        target.write(product(n, outer, product(n, inner, columns))[..., source.begin :, :])
    return result
