"""The reference back end, which users call "torch": the formulas, on any device, in chunks that bound their memory.

It also computes every back end's second and higher derivatives.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pairkit._backends.progress import listener
from pairkit._dispatch.sizes import for_device
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.derivatives import Function, Masks, differentiate, mask_of, shaped_like_result
from pairkit._pairs.operation import Gradients, Operation

# A formula holds about six temporaries of this many float64 elements.
_CHUNK, _DEVICE_CHUNK = 2**18, 2**23


def supports(operation: Operation) -> bool:
    return type(operation.pairs) in operation.reduction.takes


def check_support(operation: Operation) -> None:
    if not supports(operation):
        raise NotImplementedError(f"{type(operation.reduction).__name__} has no formula over {operation.pairs.name!r}")


def forward(operation: Operation, result: Tensor) -> None:
    evaluate(operation, (), (), [result])
    if operation.reduction.is_mirrored(operation) and result.numel():
        _mirror(result)


def reads_result(operation: Operation) -> bool:
    return False


def sums_in_backward(operation: Operation) -> bool:
    return False


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    names = list(operation.tensors())
    mask = mask_of([name in gradients for name in names])
    evaluate(operation, (mask,), [upstream], [gradients[name] for name in names if name in gradients])


def evaluate(operation: Operation, masks: Masks, cotangents: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Fills the outputs of the derivative that the masks name."""
    check_support(operation)
    named, reduction, n = operation.tensors(), operation.reduction, operation.x1.count
    # Making a view raises if the storage was freed or shrunk, where reading it would crash.
    inputs = [tensor.as_strided(tensor.shape, tensor.stride()) for tensor in (*named.values(), *cotangents)]
    # What has the result's shape is cut to the chunk's rows. Every chunk adds to all the rest.
    cut_inputs, cut_outputs = (
        [flag and reduction.axis is not None for flag in flags] for flags in shaped_like_result(masks, len(named))
    )
    totals = [out if cut else _CompensatedSum(out) for out, cut in zip(outputs, cut_outputs, strict=True)]

    def part(tensor: Tensor, entries: tuple[slice, ...], begin: int, end: int, cut: bool) -> Tensor:
        tensor = tensor[_own_entries(tensor, entries)]
        if not cut or reduction.axis is None:
            return tensor
        first = reduction.start(n, begin)
        return tensor.narrow(reduction.axis, first, reduction.start(n, end) - first)

    for entries, begin, end in _chunks(operation, masks):
        chunk = [part(tensor, entries, begin, end, cut) for tensor, cut in zip(inputs, cut_inputs, strict=True)]
        for total, values in zip(totals, _chunk_outputs(operation, masks, chunk, begin, end), strict=True):
            if isinstance(total, _CompensatedSum):
                total.add(entries, values)
            else:
                part(total, entries, begin, end, True).copy_(values)
    for out, total in zip(outputs, totals, strict=True):
        if isinstance(total, _CompensatedSum):
            out.copy_(total.sum)


def device_chunk(operation: Operation, order: int) -> int:
    """How many differences fit in about 512 MiB of temporaries.

    Each pair's own are worth three more features, and each order of derivative keeps about four times as many.
    """
    width = operation.x1.width
    return _DEVICE_CHUNK * width // (width + 3) // 4**order


def row_ranges(operation: Operation, budget: int) -> list[tuple[int, int]]:
    """Cuts the reduction's rows into ranges of about `budget` differences per batch entry."""
    rows, step = operation.reduction.rows(operation.x1.count), max(budget // _row_size(operation), 1)
    return [(begin, min(begin + step, rows)) for begin in range(0, rows, step)]


def _row_size(operation: Operation) -> int:
    return max(operation.pairs.partners(operation) * operation.x1.width, 1)


def _chunks(operation: Operation, masks: Masks) -> Iterator[tuple[tuple[slice, ...], int, int]]:
    shape = operation.shape()
    if 0 in shape:
        return
    # Each chunk makes a whole gradient of the points, which must not outweigh its share of the work.
    sizes = [points.count * points.width for points in (operation.x1, operation.second)]
    chunk = for_device(operation.x1.data, _CHUNK, device_chunk(operation, len(masks)))
    budget = max(chunk, *sizes) if masks else chunk
    room = budget // max(operation.x1.count * _row_size(operation), 1)
    cuts: list[list[slice]] = []
    for size in reversed(shape[:-2]):
        step = max(room, 1)
        cuts.insert(0, [slice(first, first + step) for first in range(0, size, step)])
        room //= size
    ranges = row_ranges(operation, budget)
    count = len(ranges) * math.prod(map(len, cuts))
    for done, (entries, (begin, end)) in enumerate(itertools.product(itertools.product(*cuts), ranges)):
        if listener.report is not None:
            listener.report(done / count)
        yield entries, begin, end


def _own_entries(tensor: Tensor, entries: tuple[slice, ...]) -> tuple[slice, ...]:
    sizes = tensor.shape[:-2]
    own = entries[len(entries) - len(sizes) :]
    return tuple(slice(None) if size == 1 else cut for size, cut in zip(sizes, own, strict=True))


def _chunk_outputs(operation: Operation, masks: Masks, chunk: list[Tensor], begin: int, end: int) -> Sequence[Tensor]:
    def formula(tensors: Sequence[Tensor]) -> Tensor:
        part = operation.holding(dict(zip(operation.tensors(), tensors, strict=True)))
        return part.reduction.formula(part, begin, end)

    if not masks:
        return [formula(chunk)]
    # Inside an operator autograd is switched off; leaving inference mode switches it on.
    with torch.inference_mode(False):
        leaves = [widen(t.detach()).clone() if t.is_floating_point() else t for t in chunk]
        pull_back = functools.partial(_pull_back, nested=len(masks) > 1)
        return [output.detach() for output in differentiate(formula, masks, leaves, pull_back)]


def _pull_back(
    function: Function, primals: Sequence[Tensor], cotangents: Sequence[Tensor], nested: bool
) -> tuple[Tensor, ...]:
    variables = [primal.view_as(primal).requires_grad_() for primal in primals]
    products = [(out * cotangent).sum() for out, cotangent in zip(function(*variables), cotangents, strict=True)]
    loss = sum(products[1:], products[0])
    if not loss.requires_grad:
        return tuple(torch.zeros_like(variable) for variable in variables)
    return torch.autograd.grad(loss, variables, create_graph=nested, materialize_grads=True)


class _CompensatedSum:
    """Kahan's summation: there can be as many chunks as rows, all rounding the same way."""

    def __init__(self, like: Tensor) -> None:
        self.sum = widen(like).new_zeros(like.shape)
        self._carry = torch.zeros_like(self.sum)

    def add(self, entries: tuple[slice, ...], terms: Tensor) -> None:
        where = _own_entries(self.sum, entries)
        total, carry = self.sum[where], self._carry[where]
        corrected = terms - carry
        following = total + corrected
        carry.copy_(((following - total) - corrected).nan_to_num_(0.0, 0.0, 0.0))
        total.copy_(following)


def _mirror(square: Tensor) -> None:
    """Torch's vector and scalar code round differently, so equal pairs need not give equal bits."""
    n = square.shape[-1]
    step = max(for_device(square, _CHUNK, _DEVICE_CHUNK) // (square.numel() // n), 1)
    for begin in range(0, n, step):
        end = min(begin + step, n)
        lower = square[..., begin:end, :end]
        below = torch.ones(lower.shape[-2:], dtype=torch.bool, device=square.device).tril(begin - 1)
        lower.copy_(torch.where(below, square[..., :end, begin:end].mT, lower))
