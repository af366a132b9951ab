"""Each pair's derivatives in long double, from the textbook formulas and the manual's rules for where there is none.

They come by the complex step: the imaginary part of f(x + ih) is h f'(x), with no subtraction to lose digits.
"""

import numpy as np
import oracle

# Far below the smallest float64, and far above the smallest long double.
STEP = np.longdouble(2) ** -4000
_COSINES = ("cosine", "correlation")


def _extended(function, slope):
    """The function just off the real line. Where its slope is not finite, that counts as 0."""

    def extended(z):
        slopes = slope(z.real)
        return function(z.real) + 1j * (z.imag * np.where(np.isfinite(slopes), slopes, 0))

    return extended


def _power(z, p):
    return _extended(lambda t: t**p, lambda t: p * t ** (p - 1))(z)


_abs = _extended(np.abs, np.sign)
# At coincident points the square of the step leaves a trace below 0.
_sqrt = _extended(lambda t: np.sqrt(np.maximum(t, 0)), lambda t: 0.5 / np.sqrt(t))
_log1p = _extended(np.log1p, lambda t: 1 / (1 + t))
_sin, _cos = _extended(np.sin, np.cos), _extended(np.cos, lambda t: -np.sin(t))
_asin = _extended(np.arcsin, lambda t: 1 / np.sqrt(1 - t * t))


def _ratio(top, bottom):
    return np.where(bottom.real == 0, 0, top / bottom)


def _fixed_at_zero(z):
    return np.where(z.real == 0, 0, z)


def _chebyshev(x, y, w):
    sizes = _abs(x - y) * (w.real > 0)
    ties = (sizes.real == sizes.real.max(-1, keepdims=True)) & (w.real > 0)
    return (sizes * ties).sum(-1) / ties.sum(-1)


def _minkowski(x, y, w):
    return _power((_fixed_at_zero(w) * _abs(x - y) ** 3).sum(-1), 1 / np.longdouble(3))


def _length(x, w):
    return _sqrt((w * x * x).sum(-1, keepdims=True))


def _cosine(x, y, w):
    return (w * (x / _length(x, w) - y / _length(y, w)) ** 2).sum(-1) / 2


def _centred(x, w):
    x = x - x[..., :1].real
    return x - (w * x).sum(-1, keepdims=True) / w.sum()


def _canberra(x, y, w):
    terms = _ratio(_abs(x - y), _abs(x) + _abs(y))
    return (w * np.where(x.real * y.real > 0, terms, terms.real)).sum(-1)


def _jensenshannon(x, y, _):
    x, y = (_fixed_at_zero(side) / _fixed_at_zero(side).sum(-1, keepdims=True) for side in (x, y))
    skew = _ratio(x - y, x + y)
    return _sqrt(sum(np.where(p.real > 0, p * _log1p(t), 0) for p, t in [(x, skew), (y, -skew)]).sum(-1) / 2)


def _haversine(x, y, _):
    squares = _sin((x - y) / 2) ** 2
    return 2 * _asin(_sqrt(squares[..., 0] + _cos(x[..., 0]) * _cos(y[..., 0]) * squares[..., 1]))


def _of_counts(formula):
    def distance(x, y, w):
        x, y = x.real != 0, y.real != 0
        return _ratio(*formula(*((w * (left & right)).sum(-1) for left in (x, ~x) for right in (y, ~y))))

    return distance


# Each takes points that broadcast, and w, V or VI. Minkowski's p is 3.
FORMULAS = {
    "euclidean": lambda x, y, w: _length(x - y, w)[..., 0],
    "nan_euclidean": lambda x, y, _: _length(x - y, 1)[..., 0],  # with no value missing
    "sqeuclidean": lambda x, y, w: (w * (x - y) ** 2).sum(-1),
    "cityblock": lambda x, y, w: (w * _abs(x - y)).sum(-1),
    "chebyshev": _chebyshev,
    "minkowski": _minkowski,
    "seuclidean": lambda x, y, V: _length(x - y, 1 / V)[..., 0],
    "mahalanobis": lambda x, y, VI: _sqrt((((x - y) @ VI) * (x - y)).sum(-1)),
    "cosine": _cosine,
    "correlation": lambda x, y, w: _cosine(_centred(x, w), _centred(y, w), w),
    "negative_dot": lambda x, y, _: -(x * y).sum(-1),
    "braycurtis": lambda x, y, w: _ratio((w * _abs(x - y)).sum(-1), (w * _abs(x + y)).sum(-1)),
    "canberra": _canberra,
    "jensenshannon": _jensenshannon,
    "haversine": _haversine,
    "hamming": lambda x, y, w: (w * (x.real != y.real)).sum(-1) / w.sum(),
    "jaccard": _of_counts(lambda a, b, c, d: (b + c, a + b + c)),
    "dice": _of_counts(lambda a, b, c, d: (b + c, 2 * a + b + c)),
    "sokalsneath": _of_counts(lambda a, b, c, d: (2 * (b + c), a + 2 * (b + c))),
    "rogerstanimoto": _of_counts(lambda a, b, c, d: (2 * (b + c), a + d + 2 * (b + c))),
    "russellrao": _of_counts(lambda a, b, c, d: (b + c + d, a + b + c + d)),
    "yule": _of_counts(lambda a, b, c, d: (2 * b * c, a * d + b * c)),
}


def _operands(x, y, parameter):
    x, y, parameter = (oracle.wide(tensor).astype(np.clongdouble) for tensor in (x, y, parameter))
    return x[:, None], y[None], parameter


def _slopes(function, at, shape):
    steps = 1j * STEP * np.eye(np.prod(shape)).astype(np.longdouble).reshape(-1, *shape)
    with np.errstate(all="ignore"):
        return np.stack([function(at + step).imag / STEP for step in steps], -1)


def _as_the_cosine_takes(name, x, w):
    return x if name == "cosine" else _centred(x, w)


def point_terms(name, x, y, parameter):
    """(n, m, d): each distance's derivative in its row of x. And (n, m): the size that the bound counts for it."""
    share_of_eps = np.finfo(np.float64).eps / oracle.eps(x.dtype)
    x, y, w = _operands(x, y, parameter)
    terms = _slopes(lambda x: FORMULAS[name](x, y, w), x, x.shape[-1:])
    with np.errstate(all="ignore"):
        distance = FORMULAS[name](x, y, w).real
    if name == "braycurtis":
        return terms, (1 + distance) * oracle.norm(w.real) / (w.real * np.abs(x + y)).sum(-1)
    apart = np.where(distance > 0, distance, 1)
    if name == "jensenshannon":
        return terms, (oracle.norm(terms) + np.sqrt(x.shape[-1]) / x.real.sum(-1)) / apart
    if name == "haversine":
        return terms, oracle.norm(terms) + share_of_eps / (np.sin(apart) * np.cos(apart / 2))
    if name not in _COSINES:
        return terms, oracle.norm(terms)
    # Without weights this is 1 / ‖x‖.
    size = np.sqrt(w.real.max()) / _length(_as_the_cosine_takes(name, x, w), w).real[..., 0]
    return terms, np.broadcast_to(size, terms.shape[:2])


def parameter_terms(name, x, y, parameter):
    """The same, in the elements of w, V or VI."""
    x, y, w = _operands(x, y, parameter)
    terms = _slopes(lambda w: FORMULAS[name](x, y, w), w, w.shape)
    if name == "braycurtis":
        parts = oracle.norm((x - y).real) + FORMULAS[name](x, y, w).real * oracle.norm((x + y).real)
        return terms, parts / (w.real * np.abs(x + y)).sum(-1)
    if name not in _COSINES:
        return terms, oracle.norm(terms)
    # A cosine's error is absolute here too. A weight multiplies a feature's square in each unit vector.
    rows = [_as_the_cosine_takes(name, side, w) for side in (x, y)]
    return terms, sum(oracle.norm((row / _length(row, w)).real ** 2) for row in rows) / 2
