"""Converts between square distance matrices and the condensed order of ``pdist``."""

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._arguments import ArrayLike, as_tensor
from pairkit._formulas.sinks import condensed_start

# Elements copied at a time. Their int64 indices would otherwise outweigh the result.
_CHUNK = 2**18


def squareform(condensed: ArrayLike) -> Tensor:
    """The symmetric matrix (..., n, n), with a zero diagonal, of condensed distances (..., n(n-1)/2).

    >>> pk.squareform(torch.tensor([1, 2, 3]))
    tensor([[0, 1, 2],
            [1, 0, 3],
            [2, 3, 0]])
    """
    flat = as_tensor("condensed", condensed)
    length = flat.shape[-1] if flat.ndim else 0
    n = torch.sym_int(torch.sym_sqrt(2 * length)) + 1
    if flat.ndim == 0 or n * (n - 1) // 2 != length:
        raise ValueError(f"condensed has shape {tuple(flat.shape)}; it must be (..., n(n-1)/2) for some n")
    if length == 0:
        return torch.nn.functional.pad(flat, (0, 1)).unsqueeze(-1)

    def rows(begin: int, end: int) -> Tensor:
        j = torch.arange(n, device=flat.device)
        i = j[begin:end, None]
        before = (j * (2 * n - 3 - j)) // 2 - 1  # pair (i, j) with i < j lies at before[i] + j
        index = torch.where(i < j, before[begin:end, None] + j, before + i)
        block = flat[..., index]
        block.diagonal(begin, -2, -1).zero_()
        return block

    ranges = _row_ranges(flat, n, flat.shape[:-1])
    if len(ranges) == 1:
        return rows(0, n)
    square = flat.new_empty((*flat.shape[:-1], n, n))
    for begin, end in ranges:
        square[..., begin:end, :] = rows(begin, end)
    return square


def condense(square: ArrayLike) -> Tensor:
    """The entries above the diagonal of ``square`` (..., n, n), row by row, as (..., n(n-1)/2).

    It is the inverse of :func:`squareform`. The diagonal and the lower triangle are not read.

    >>> pk.condense(torch.tensor([[0, 1, 2], [1, 0, 3], [2, 3, 0]]))
    tensor([1, 2, 3])
    """
    matrix = as_tensor("square", square)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"square has shape {tuple(matrix.shape)}; it must be (..., n, n)")
    n = matrix.shape[-1]

    def rows(begin: int, end: int) -> Tensor:
        # Unlike triu_indices, this keeps n symbolic under a tracer.
        starts = condensed_start(n, torch.arange(begin, end, device=matrix.device))
        places = torch.arange(condensed_start(n, begin), condensed_start(n, end), device=matrix.device)
        row = torch.bucketize(places, starts, right=True) - 1
        return matrix[..., row + begin, places - starts[row] + row + begin + 1]

    ranges = _row_ranges(matrix, n, matrix.shape[:-2])
    if len(ranges) <= 1:
        return rows(0, n)
    flat = matrix.new_empty((*matrix.shape[:-2], condensed_start(n, n)))
    for begin, end in ranges:
        flat[..., condensed_start(n, begin) : condensed_start(n, end)] = rows(begin, end)
    return flat


def _row_ranges(source: Tensor, n: int, batch: torch.Size) -> list[tuple[int, int]]:
    # Backward would make a whole gradient per chunk, and a tracer would unroll the loop.
    if (source.requires_grad and torch.is_grad_enabled()) or _modes.is_observed() or not _modes.is_plain(source):
        return [(0, n)]
    step = max(_CHUNK // max(n * batch.numel(), n, 1), 1)
    return [(begin, min(begin + step, n)) for begin in range(0, n, step)]
