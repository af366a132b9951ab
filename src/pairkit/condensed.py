"""Converts between square distance matrices and the condensed order of ``pdist``."""

import math
from typing import Any

import torch
from torch import Tensor

from pairkit import _native
from pairkit._dispatch import modes, onnx
from pairkit._dispatch.sizes import for_device
from pairkit._inputs.arguments import ArrayLike, as_tensor, warn
from pairkit._inputs.extents import check_storage
from pairkit._pairs.shapes import condensed_start

# Elements copied at a time. Indices for all of them would outweigh the result.
_CHUNK, _DEVICE_CHUNK = 2**18, 2**22
# Rows up to this length are copied faster entry by entry than as runs.
_SHORT = 64


def squareform(condensed: ArrayLike) -> Tensor:
    """The symmetric matrix of distances that are listed in the order of [`pdist`][pairkit.pdist].

    Unlike SciPy's `squareform`, it goes one way only. [`condense`][pairkit.condense] goes back.

    Formula:
        ```text
        out[i, j] = out[j, i] = condensed[n i − i (i + 1) / 2 + j − i − 1]   for i < j
        out[i, i] = 0
        ```

    Args:
        condensed: One value for each pair of `n` points, `(..., n(n-1)/2)`.

    Returns:
        The matrices, `(..., n, n)`, in the dtype of `condensed`.

    Raises:
        ValueError: If the last dimension is missing, or is not n(n − 1)/2 for any n.

    Warns:
        UserWarning: If `condensed` is itself a symmetric matrix with a zero diagonal, so that `condense` was probably
            meant. Its rows are still read as a batch. Only eager CPU calls look for this.

    Notes:
        - An empty last dimension stands for one point, and gives a 1 × 1 matrix.

    Examples:
        >>> pk.squareform(torch.tensor([1, 2, 3]))
        tensor([[0, 1, 2],
                [1, 0, 3],
                [2, 3, 0]])
    """
    flat = as_tensor("condensed", condensed)
    length = flat.shape[-1] if flat.ndim else 0
    n = torch.sym_int((2 * length) ** 0.5) + 1
    if flat.ndim == 0 or n * (n - 1) // 2 != length:
        hint = ". To turn a square matrix into that form, call condense" if _is_square(flat) else ""
        raise ValueError(f"condensed has shape {tuple(flat.shape)}; it must be (..., n(n-1)/2) for some n{hint}")
    if not modes.is_compiling() and modes.is_jit_tracing():
        # The trace keeps this n, so it must fail for any other length.
        flat = flat.unflatten(-1, (n * (n - 1) // 2,))
    if length == 0:
        return torch.nn.functional.pad(flat, (0, 1)).unsqueeze(-1)
    if flat.ndim > 1 and modes.is_readable(flat) and _holds_distance_matrices(flat):
        warn(
            f"condensed has shape {tuple(flat.shape)} and is symmetric with a zero diagonal, but each of its rows is "
            f"read as the condensed distances of {n} points. To turn a square matrix into that form, call condense"
        )
    return _unfold(flat, n, mirror=True)


def condense(square: ArrayLike) -> Tensor:
    """The entries above a matrix's diagonal, in the order of [`pdist`][pairkit.pdist].

    It is the inverse of [`squareform`][pairkit.squareform].

    Formula:
        ```text
        out[n i − i (i + 1) / 2 + j − i − 1] = square[i, j]   for i < j
        ```

    Args:
        square: Matrices, `(..., n, n)`.

    Returns:
        The entries row by row, `(..., n(n-1)/2)`, in the dtype of `square`.

    Raises:
        ValueError: If `square` is not `(..., n, n)`.

    Notes:
        - The diagonal and the lower triangle are not read, so the matrix need not be symmetric.

    Examples:
        >>> pk.condense(torch.tensor([[0, 1, 2], [1, 0, 3], [2, 3, 0]]))
        tensor([1, 2, 3])
    """
    matrix = as_tensor("square", square)
    if not _is_square(matrix):
        hint = ". To turn condensed distances into that form, call squareform" if matrix.ndim == 1 else ""
        raise ValueError(f"square has shape {tuple(matrix.shape)}; it must be (..., n, n){hint}")
    return _fold(matrix, matrix.shape[-1], mirror=False)


def _is_square(tensor: Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2]


def _holds_distance_matrices(tensor: Tensor) -> bool:
    """Allows for the rounding of ``torch.cdist``, whose diagonal is the square root of an error."""
    if not _is_square(tensor) or tensor.shape[-1] == 1 or not tensor.numel():
        return False
    check_storage(tensor)
    # Two entries rule out nearly every true batch.
    matrix = tensor[(0,) * (tensor.ndim - 2)] if tensor.ndim > 2 else tensor
    (_, above), (below, _) = matrix[:2, :2].tolist()
    if not math.isclose(above, below, rel_tol=1e-2):
        return False
    matrix = matrix.detach().double()
    largest = matrix.abs().max()
    symmetric = (matrix - matrix.T).abs().max() < 1e-4 * largest
    return bool(symmetric and matrix.diagonal().abs().max() < 1e-2 * largest)


@onnx.translated
def _unfold(flat: Tensor, n: int, mirror: bool) -> Tensor:
    """The matrix with `flat` above a zero diagonal, and below it either the same or zeros."""
    if _goes_by_panels(flat, n, flat.shape[:-1]):
        return _ByPanels.apply(flat, n, mirror, True)
    return _diagonal_block(flat, n, mirror, 0, n)


@onnx.translated
def _fold(matrix: Tensor, n: int, mirror: bool) -> Tensor:
    """The adjoint of `_unfold`: the entries above the diagonal, plus their mirror images if asked."""
    if _goes_by_panels(matrix, n, matrix.shape[:-2]):
        return _ByPanels.apply(matrix, n, mirror, False)
    if modes.is_exporting_onnx():
        i, j = onnx.triu_indices(n, n, 1, matrix.device)
        return matrix[..., i, j]
    # Unlike triu_indices, this keeps n symbolic under a tracer.
    starts = condensed_start(n, torch.arange(n, device=matrix.device))
    places = torch.arange(condensed_start(n, n), device=matrix.device)
    i = torch.bucketize(places, starts, right=True) - 1
    j = places - starts[i] + i + 1
    return matrix[..., i, j] + matrix[..., j, i] if mirror else matrix[..., i, j]


def _goes_by_panels(source: Tensor, n: int, batch: torch.Size) -> bool:
    # A tracer would unroll the loop, and the transforms differentiate indexing as it is.
    return not modes.is_observed() and n > 1 and n * n * batch.numel() > _CHUNK and modes.is_eager(source)


class _ByPanels(torch.autograd.Function):
    """Both maps are linear, and each is the other's derivative. Autograd would make a whole gradient per panel."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, n: int, mirror: bool, unfolds: bool) -> Tensor:
        ctx.settings = n, mirror, unfolds
        check_storage(source)
        return (_unfold_panels if unfolds else _fold_panels)(source, n, mirror)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        n, mirror, unfolds = ctx.settings
        return (_fold if unfolds else _unfold)(upstream, n, mirror), None, None, None


def _panels(like: Tensor, n: int, batch: torch.Size) -> list[tuple[int, int]]:
    step = max(for_device(like, _CHUNK, _DEVICE_CHUNK) // (n * batch.numel()), 1)
    return [(begin, min(begin + step, n)) for begin in range(0, n, step)]


def _offsets(n: int, rows: Tensor) -> Tensor:
    """Pair (i, j) with i < j lies at the offset of row i, plus j."""
    return (rows * (2 * n - 3 - rows)) // 2 - 1


def _diagonal_block(flat: Tensor, n: int, mirror: bool, begin: int, end: int) -> Tensor:
    j = torch.arange(begin, end, device=flat.device)
    i, offsets = j[:, None], _offsets(n, j)
    block = flat[..., torch.where(i < j, offsets[:, None] + j, offsets + i)]
    if modes.is_exporting_onnx():
        return torch.where(i == j, 0, block)
    block.diagonal(0, -2, -1).zero_()
    return block if mirror else torch.where(i < j, block, 0)


def _empty(like: Tensor, *shape: int) -> Tensor:
    tensor = like.new_empty(shape)
    if tensor.is_cpu:
        _native.module.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _unfold_panels(flat: Tensor, n: int, mirror: bool) -> Tensor:
    if n <= _SHORT:
        return _diagonal_block(flat, n, mirror, 0, n)
    square = _empty(flat, *flat.shape[:-1], n, n)
    starts = _offsets(n, torch.arange(n, device=flat.device))
    for begin, end in _panels(flat, n, flat.shape[:-1]):
        square[..., begin:end, begin:end] = _diagonal_block(flat, n, mirror, begin, end)
        if end < n:
            # The rest of each row is a run of `flat`, so it takes one index.
            rest = flat.unfold(-1, n - end, 1)[..., starts[begin:end] + end, :]
            square[..., begin:end, end:] = rest
            square[..., end:, begin:end] = rest.mT if mirror else 0
    return square


def _fold_panels(matrix: Tensor, n: int, mirror: bool) -> Tensor:
    flat = _empty(matrix, *matrix.shape[:-2], condensed_start(n, n))
    if matrix.is_cpu and matrix.dtype in (torch.float32, torch.float64):
        _native.module.fold(matrix, flat.unsqueeze(-2), mirror, torch.get_num_threads())
        return flat
    for begin, end in _panels(matrix, n, matrix.shape[:-2]):
        panel = matrix[..., begin:end, begin:]
        if mirror:
            # Columns are read across several times faster once they are compact.
            panel = torch.add(panel, matrix[..., begin:, begin:end].contiguous().mT, out=panel.new_empty(panel.shape))
        # Each row has a run up to the diagonal, and then the run that is kept.
        lengths = [length for row in range(end - begin) for length in (row + 1, n - begin - row - 1)]
        runs = panel.flatten(-2).split(lengths, -1)[1::2]
        torch.cat(runs, -1, out=flat[..., condensed_start(n, begin) : condensed_start(n, end)])
    return flat
