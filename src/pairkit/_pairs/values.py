"""An operation's measure and profile between some points, with derivatives that a masked pair cannot spoil."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.masking import shielded, spoiler, stand_in
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation
from pairkit._pairs.sums import spread
from pairkit._pairs.terms import Form, Profile


def pair_values(operation: Operation, x: Tensor, y: Tensor) -> Tensor:
    """The matrix of distances or kernel values between the rows of x and y."""
    return partner_values(operation, x, y.unsqueeze(-3))


def partner_values(operation: Operation, x: Tensor, partners: Tensor) -> Tensor:
    """Each of the n rows of x against its own (..., n or 1, m, d) partners."""
    measure, profile, form = operation.measure, operation.profile, operation.reduction.form
    x, y = widen(x).unsqueeze(-2), widen(partners)
    if profile is None or not measure.parts():
        return _values(measure, profile, form, x, y)
    values, centres, feature, term = [], [], 0, 0
    for factor in measure.parts():
        features, terms = slice(feature, feature + factor.width), slice(term, term + factor.terms)
        own = factor.measure.holding({} if measure.weights is None else {"weights": measure.weights[..., features]})
        part = Profile(profile.terms[terms], profile.params[..., terms, :])
        forms: list[Form] = ["value", "centred"] if form == "centred" else [form]
        values += [_values(own, part, each, x[..., features], y[..., features]) for each in forms]
        centres.append(part.centre(widen(part.params)))
        feature, term = features.stop, terms.stop
    if form == "log":
        return sum(values[1:], values[0])
    stacked = torch.stack(torch.broadcast_tensors(*values), -1)
    return shielded(lambda rows: _product(rows) if form == "value" else _centred(rows, centres), stacked).squeeze(-1)


def _product(rows: Tensor) -> Tensor:
    first, *others = rows.split(1, -1)
    for other in others:
        first = first * other
    return first


def _centred(rows: Tensor, centres: list[Tensor]) -> Tensor:
    """The centred product, from each factor's value and centred value in turn."""
    columns, centres = rows.split(1, -1), [spread(centre.unsqueeze(-1), rows[..., :1]) for centre in centres]
    near, centre = columns[1], centres[0]
    for value, centred, own in zip(columns[2::2], columns[3::2], centres[1:], strict=True):
        near, centre = near * value + centre * centred, centre * own
    # That does not cancel near the centre, but in the tail its derivative does.
    plain = _product(rows[..., ::2])
    return torch.where(near.abs() < centre / 2, near, plain - centre)


def _values(measure: Measure, profile: Profile | None, form: Form, x: Tensor, y: Tensor) -> Tensor:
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
    else:
        # Infinitely far away, a constant or k - k(0) still has a derivative in the scales.
        limit = profile.far_away(widen(profile.params), form)
        fixed = fixed + (limit - limit.detach())
    # Small enough for any power of their product, and apart.
    _, clean = evaluate(stand_in(x, frozen.unsqueeze(-1), 2.0**-9), stand_in(y, frozen.unsqueeze(-1), 2.0**-8))
    if form == "log":
        # Scales of 0 leave no term anywhere. A spoiler would make that NaN, and pass it to the other factors.
        spoilt = spoilt & (clean.detach() != -torch.inf)
    return torch.where(frozen, fixed + torch.where(spoilt, spoiler(clean), 0), clean)


def _are_wild(x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """For each pair, whether a slope could be NaN or overflow. A weight's slope may be a square."""
    limit = torch.finfo(x.dtype).max ** (1 if weights is None else 0.5) / 4
    tame = (x.detach().abs() < limit).all(-1) & (y.detach().abs() < limit).all(-1)
    return ~(tame if weights is None else tame & weights.detach().isfinite().all(-1))
