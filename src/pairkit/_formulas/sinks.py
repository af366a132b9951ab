"""Where the pairs' values go. A sink's formula computes the part of the result that some of its rows give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit import _modes
from pairkit._arguments import broadcast
from pairkit._formulas.job import Job, Operands, second_points
from pairkit._formulas.masking import shielded, spoiler, stand_in
from pairkit._formulas.measures import MEASURES
from pairkit._formulas.terms import Form, profile

# Elements of x2 that the search for neighbours takes at a time.
_BLOCK = 2**20


class Sink(NamedTuple):
    # The result's last two dimensions.
    shape: Callable[[Job, Operands], tuple[int, int]]
    # Takes the job, the operands, and the range of rows.
    formula: Callable[[Job, Operands, int, int], Tensor]
    # The dimension along which the parts follow each other, or None if they add up.
    axis: int | None = -2
    # Given n and a row, where its part starts along that dimension.
    start: Callable[[int, int], int] = lambda n, row: row
    # Given n, the number of rows.
    rows: Callable[[int], int] = lambda n: n
    # How many points each row meets.
    partners: Callable[[Operands], int] = lambda operands: second_points(operands).shape[-2]


def widen(tensor: Tensor) -> Tensor:
    """To the type that the formulas compute in. Apple's GPUs have no float64."""
    return tensor.to(torch.float32 if tensor.is_mps else torch.float64)


def pair_values(job: Job, operands: Operands, x: Tensor, y: Tensor, form: Form = "value") -> Tensor:
    """The matrix of distances or kernel values between some points."""
    return _values(job, operands, x, y.unsqueeze(-3), form)


def _values(job: Job, operands: Operands, x: Tensor, partners: Tensor, form: Form) -> Tensor:
    """Each of the n rows of x against its own (..., n or 1, m, d) partners."""
    x, y = widen(x).unsqueeze(-2), widen(partners)
    weights = None if operands[2] is None else widen(operands[2]).unsqueeze(-2)

    def evaluate(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        measured = MEASURES[job.measure].formula(x, y, weights, job)
        return measured, profile(job.terms, measured, widen(operands[3]), form) if job.terms else measured

    measured, values = evaluate(x, y)
    if not _modes.is_pulled_back(values):
        return values
    fixed = values.detach()
    frozen = ~(measured.detach().isfinite() & fixed.isfinite())
    if _modes.is_nowhere(frozen):
        return values
    spoilt = ~fixed.isfinite()
    if not job.terms:
        # Between tame points, a distance that overflows still has its slope, and 0 / 0 has a slope of 0.
        spoilt = spoilt & _are_wild(x, y, weights)
        frozen = spoilt | fixed.isnan()
    elif form == "centred":
        # Infinitely far away, k - k(0) still has a derivative in the scales.
        scales = widen(operands[3])[..., :1].sum(-2, keepdim=True)
        fixed = fixed - (scales - scales.detach())
    # Small enough for any power of their product, and apart.
    _, clean = evaluate(stand_in(x, frozen.unsqueeze(-1), 2.0**-9), stand_in(y, frozen.unsqueeze(-1), 2.0**-8))
    return torch.where(frozen, fixed + torch.where(spoilt, spoiler(clean), 0), clean)


def _are_wild(x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """For each pair, whether a slope could be NaN or overflow. A weight's slope may be a square."""
    limit = torch.finfo(x.dtype).max ** (1 if weights is None else 0.5) / 4
    tame = (x.detach().abs() < limit).all(-1) & (y.detach().abs() < limit).all(-1)
    return ~(tame if weights is None else tame & weights.detach().isfinite().all(-1))


def row_values(job: Job, operands: Operands, begin: int, end: int, form: Form = "value") -> Tensor:
    return pair_values(job, operands, operands[0][..., begin:end, :], second_points(operands), form)


def _dense(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """A non-zero option asks for k - k(0) in place of k."""
    return row_values(job, operands, begin, end, "centred" if job.option else "value")


def _rowwise(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """n = m = 1. For a norm, the option is added to each difference."""
    if job.measure == "similarity" or not job.option:
        return row_values(job, operands, begin, end)
    x, y = widen(operands[0]), widen(operands[1])
    difference = x - y
    # The subtraction's rounding error matters where the option cancels the rest.
    lost = x - difference
    error = ((x - (difference + lost)) + (lost - y)).detach().nan_to_num(0.0)
    return pair_values(job, operands, (difference + job.option) + error, x.new_zeros((1, 1)))


def condensed_start(n: int, row: Any) -> Any:
    return row * (2 * n - row - 1) // 2


def _condensed(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    x = operands[0][..., begin:, :]
    values = pair_values(job, operands, x[..., : end - begin, :], x)
    i, j = torch.triu_indices(end - begin, x.shape[-2], 1, device=x.device)
    return values[..., i, j].unsqueeze(-2)


def _packed(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """Its rows are the columns of LAPACK's array: part of a row of the trailing block, then a leading column."""
    x = operands[0]
    n = x.shape[-2]
    odd, half = n % 2, (n + 1) // 2
    leading = pad(row_values(job, operands, begin, end), (1 - odd, 0))
    trailing = pair_values(job, operands, x[..., half - odd + begin : half - odd + end, :], x[..., half:, :])
    trailing = pad(trailing, (0, half + 1 - odd))
    return (leading.triu(begin + 1 - odd) + trailing.tril(begin - odd)).flatten(-2).unsqueeze(-2)


def _matmul(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """K @ right, with the option as for a dense result."""
    return shielded(lambda rows: rows @ widen(operands[5]), _dense(job, operands, begin, end))


def _logsumexp(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """Two columns that add up to log Σ k exp(right): the largest term, as a constant, and the rest.

    Far in the tails their sum has too few digits to give a kernel's backward its weights.
    """
    logs = row_values(job, operands, begin, end, "log")
    if operands[5] is not None:
        bias = widen(operands[5]).mT
        logs = torch.where(bias == -torch.inf, -torch.inf, logs + bias)
    peak = pad(logs.detach(), (0, 1), value=torch.finfo(logs.dtype).min).amax(-1, keepdim=True)
    is_empty = (logs == -torch.inf).all(-1, keepdim=True)

    def rest(rows: Tensor) -> Tensor:
        mass = torch.where(rows == torch.inf, 0, rows - peak.nan_to_num(0.0, torch.inf)).exp().sum(-1, keepdim=True)
        return torch.where(is_empty, 1, mass).log()

    return torch.cat([peak, torch.where(is_empty, -torch.inf, shielded(rest, logs))], -1)


def _contrast(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """Σ aᵢ aⱼ (withinⱼ if i and j are in one group, else -1) (kᵢⱼ - k(0)): the sum behind every MMD.

    left is (n, 3) float64: a, within (the same throughout a group) and the group. right, if given, is
    (strata + 1, 1) int64: the bounds of the runs of rows within which pairs count. A non-zero option leaves out
    i = j.
    """
    x, members = operands[0][..., begin:, :], operands[4][..., begin:, :]
    rows, columns = members[..., : end - begin, :], members.mT
    values = pair_values(job, operands, x[..., : end - begin, :], x, "centred")
    sign = torch.where(rows[..., 2:] == columns[..., 2:, :], columns[..., 1:2, :], -1)
    factors = rows[..., :1] * columns[..., :1, :] * sign
    if operands[5] is not None:
        index = torch.arange(begin, operands[0].shape[-2], device=x.device)
        stratum = torch.bucketize(index, operands[5].flatten(), right=True)
        values = torch.where(stratum[: end - begin, None] == stratum, values, 0)
    both_sides = 2 * values.triu(1) if job.option else values.triu(1) + values.triu()
    return shielded(lambda counted: (counted * factors).sum((-2, -1), keepdim=True), both_sides)


def _nearest(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """The int64 indices of the k = option nearest rows of x2, nearest first. It has no derivative.

    Ties go to the lower index, and NaN is last. Without x2, a row is not its own neighbour.
    """
    x, y, k = operands[0][..., begin:end, :], second_points(operands), int(job.option)
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    # Even one row's differences from a large database would be several times its size.
    blocks = y.split(max(_BLOCK // y.shape[-1], 1), -2)
    values = torch.cat([pair_values(job._replace(dtype=dtype), operands, x, block).to(dtype) for block in blocks], -1)
    order = values.argsort(dim=-1, stable=True)
    if operands[1] is not None:
        return order[..., :k]
    itself = order[..., :k] == torch.arange(begin, end, device=x.device).unsqueeze(-1)
    return torch.where(itself.cumsum(-1) > 0, order[..., 1 : k + 1], order[..., :k])


def _indexed(job: Job, operands: Operands, begin: int, end: int) -> Tensor:
    """Each row of x1 against the rows of x2 that its line of right, (n, k) int64, names."""
    y, indices = second_points(operands), operands[5][..., begin:end, :]
    batch = broadcast([y.shape[:-2], indices.shape[:-2]]) or ()
    flat = indices.flatten(-2).unsqueeze(-1)
    chosen = y.expand(*batch, -1, -1).gather(-2, flat.expand(*batch, -1, y.shape[-1]))
    return _values(job, operands, operands[0][..., begin:end, :], chosen.unflatten(-2, indices.shape[-2:]), "value")


def _n(operands: Operands) -> int:
    return operands[0].shape[-2]


SINKS = {
    "dense": Sink(lambda job, ops: (ops[0].shape[-2], second_points(ops).shape[-2]), _dense),
    "rowwise": Sink(lambda job, ops: (1, 1), _rowwise),
    "condensed": Sink(lambda job, ops: (1, _n(ops) * (_n(ops) - 1) // 2), _condensed, -1, condensed_start),
    "packed": Sink(
        lambda job, ops: (1, _n(ops) * (_n(ops) + 1) // 2),
        _packed,
        -1,
        lambda n, row: row * (n + 1 - n % 2),
        lambda n: (n + 1) // 2,
    ),
    "matmul": Sink(lambda job, ops: (_n(ops), ops[5].shape[-1]), _matmul),
    "logsumexp": Sink(lambda job, ops: (_n(ops), 2), _logsumexp),
    "contrast": Sink(lambda job, ops: (1, 1), _contrast, None),
    "nearest": Sink(lambda job, ops: (_n(ops), int(job.option)), _nearest),
    "indexed": Sink(lambda job, ops: (_n(ops), ops[5].shape[-1]), _indexed, partners=lambda ops: ops[5].shape[-1]),
}


def result_shape(job: Job, operands: Operands) -> tuple[int, ...]:
    shape = SINKS[job.sink].shape(job, operands)
    batches = []
    for operand in operands:
        if operand is not None and operand.ndim > 2:
            batches.append(operand.shape[:-2])
    return (*broadcast(batches), *shape) if batches else shape  # type: ignore[misc]
