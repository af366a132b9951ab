"""An operation's measure and profile between some points, with derivatives that a masked pair cannot spoil."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.masking import spoiler, stand_in
from pairkit._pairs.operation import Operation
from pairkit._pairs.sums import spread


def pair_values(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    """The matrix of distances or kernel values between the rows of x and y."""
    return partner_values(operation, x, y.unsqueeze(-3))


def partner_values(operation: Operation, x: Tensor, partners: Tensor) -> Tensor:
    """Each of the n rows of x against its own (..., n or 1, m, d) partners."""
    measure, profile, form = operation.measure, operation.profile, operation.reduction.form
    x, y = widen(x).unsqueeze(-2), widen(partners)
    weights = None if measure.weights is None else spread(widen(measure.weights).unsqueeze(-2), x, y)
    x, y = spread(x, y), spread(y, x)

    def evaluate(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        measured = measure.formula(x, y, weights)
        return measured, measured if profile is None else profile.formula(measured, widen(profile.params), form)

    measured, values = evaluate(x, y)
    if not modes.is_pulled_back(values):
        return values
    fixed = values.detach()
    frozen = ~(measured.detach().isfinite() & fixed.isfinite())
    if modes.is_nowhere(frozen):
        return values
    spoilt = ~fixed.isfinite()
    if profile is None:
        # Between tame points, a distance that overflows still has its slope, and 0 / 0 has a slope of 0.
        spoilt = spoilt & _are_wild(x, y, weights)
        frozen = spoilt | fixed.isnan()
    elif form == "centred":
        # Infinitely far away, k - k(0) still has a derivative in the scales.
        scales = widen(profile.params)[..., :1].sum(-2, keepdim=True)
        fixed = fixed - (scales - scales.detach())
    # Small enough for any power of their product, and apart.
    _, clean = evaluate(stand_in(x, frozen.unsqueeze(-1), 2.0**-9), stand_in(y, frozen.unsqueeze(-1), 2.0**-8))
    return torch.where(frozen, fixed + torch.where(spoilt, spoiler(clean), 0), clean)


def _are_wild(x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """For each pair, whether a slope could be NaN or overflow. A weight's slope may be a square."""
    limit = torch.finfo(x.dtype).max ** (1 if weights is None else 0.5) / 4
    tame = (x.detach().abs() < limit).all(-1) & (y.detach().abs() < limit).all(-1)
    return ~(tame if weights is None else tame & weights.detach().isfinite().all(-1))
