"""Each pair's derivatives in wide numbers, from the textbook formulas and the manual's rules for where there is none.

The formulas run on dual numbers, which carry their derivatives with them, so no subtraction loses digits.
"""

import numpy as np
import oracle

_COSINES = ("cosine", "correlation")


class Dual:
    """An array of values. `slopes` has one more axis, the last: their derivatives in each of some variables."""

    __array_ufunc__ = None  # an array on the left of an operator defers to this class

    def __init__(self, value, slopes):
        self.value, self.slopes = np.asarray(value), slopes

    def __add__(self, other):
        other = _dual(other)
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __sub__(self, other):
        other = _dual(other)
        return Dual(self.value - other.value, self.slopes - other.slopes)

    def __mul__(self, other):
        other = _dual(other)
        slopes = self.slopes * other.value[..., None] + self.value[..., None] * other.slopes
        return Dual(self.value * other.value, slopes)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other):
        other = _dual(other)
        ratio = np.asarray(self.value / other.value)
        return Dual(ratio, (self.slopes - ratio[..., None] * other.slopes) / other.value[..., None])

    def __neg__(self):
        return Dual(-self.value, -self.slopes)

    def __getitem__(self, index):
        return Dual(self.value[index], self.slopes[(*np.index_exp[index], slice(None))])

    def sum(self, keepdims=False):
        """Over the last axis of the values."""
        return Dual(self.value.sum(-1, keepdims=keepdims), self.slopes.sum(-2, keepdims=keepdims))


def _dual(number):
    return number if isinstance(number, Dual) else Dual(number, np.zeros((*np.shape(number), 1), oracle.Wide))


def _extended(function, slope):
    """The function of dual numbers. Where its slope is not finite, that counts as 0."""

    def extended(z):
        slopes = slope(z.value)
        return Dual(function(z.value), z.slopes * np.where(np.isfinite(slopes), slopes, 0)[..., None])

    return extended


def _power(z, p):
    return _extended(lambda t: t**p, lambda t: p * t ** (p - 1))(z)


_abs, _square = _extended(np.abs, np.sign), _extended(np.square, lambda t: 2 * t)
# Rounding may leave a sum just below 0.
_sqrt = _extended(lambda t: np.sqrt(np.maximum(t, 0)), lambda t: 0.5 / np.sqrt(t))
_log1p = _extended(np.log1p, lambda t: 1 / (1 + t))
_sin, _cos = _extended(np.sin, np.cos), _extended(np.cos, lambda t: -np.sin(t))
_asin = _extended(np.arcsin, lambda t: 1 / np.sqrt(1 - t * t))


def _where(condition, z, otherwise=0):
    """`otherwise` is a constant."""
    return Dual(np.where(condition, z.value, otherwise), np.where(condition[..., None], z.slopes, 0))


def _ratio(top, bottom):
    return _where(bottom.value != 0, top / bottom)


def _fixed_at_zero(z):
    return _where(z.value != 0, z)


def _chebyshev(x, y, w):
    sizes = _where(w.value > 0, _abs(x - y))
    ties = (sizes.value == sizes.value.max(-1, keepdims=True)) & (w.value > 0)
    return _where(ties, sizes).sum() / ties.sum(-1)


def _minkowski(x, y, w):
    return _power((_fixed_at_zero(w) * _power(_abs(x - y), 3)).sum(), 1 / oracle.Wide(3))


def _length(x, w):
    return _sqrt((w * _square(x)).sum(keepdims=True))


def _mahalanobis(x, y, VI):
    gaps = x - y
    return _sqrt(sum(gaps[..., row] * (VI[row] * gaps).sum() for row in range(len(VI.value))))


def _cosine(x, y, w):
    return (w * _square(x / _length(x, w) - y / _length(y, w))).sum() / 2


def _centred(x, w):
    x = x - x.value[..., :1]
    return x - (w * x).sum(keepdims=True) / w.sum()


def _canberra(x, y, w):
    terms = _ratio(_abs(x - y), _abs(x) + _abs(y))
    return (w * _where(x.value * y.value > 0, terms, terms.value)).sum()


def _jensenshannon(x, y, _):
    x, y = (_fixed_at_zero(side) / _fixed_at_zero(side).sum(keepdims=True) for side in (x, y))
    skew = _ratio(x - y, x + y)
    return _sqrt(sum(_where(p.value > 0, p * _log1p(t)) for p, t in [(x, skew), (y, -skew)]).sum() / 2)


def _haversine(x, y, _):
    squares = _square(_sin((x - y) / 2))
    return 2 * _asin(_sqrt(squares[..., 0] + _cos(x[..., 0]) * _cos(y[..., 0]) * squares[..., 1]))


def _of_counts(formula):
    def distance(x, y, w):
        x, y = x.value != 0, y.value != 0
        return _ratio(*formula(*(_where(left & right, w).sum() for left in (x, ~x) for right in (y, ~y))))

    return distance


# Each takes points that broadcast, and w, V or VI. Minkowski's p is 3.
_FORMULAS = {
    "euclidean": lambda x, y, w: _length(x - y, w)[..., 0],
    "nan_euclidean": lambda x, y, _: _length(x - y, 1)[..., 0],  # with no value missing
    "sqeuclidean": lambda x, y, w: (w * _square(x - y)).sum(),
    "cityblock": lambda x, y, w: (w * _abs(x - y)).sum(),
    "chebyshev": _chebyshev,
    "minkowski": _minkowski,
    "seuclidean": lambda x, y, V: _length(x - y, _dual(1) / V)[..., 0],
    "mahalanobis": _mahalanobis,
    "cosine": _cosine,
    "correlation": lambda x, y, w: _cosine(_centred(x, w), _centred(y, w), w),
    "negative_dot": lambda x, y, _: -(x * y).sum(),
    "braycurtis": lambda x, y, w: _ratio((w * _abs(x - y)).sum(), (w * _abs(x + y)).sum()),
    "canberra": _canberra,
    "jensenshannon": _jensenshannon,
    "haversine": _haversine,
    "hamming": lambda x, y, w: _where(x.value != y.value, w).sum() / w.sum(),
    "jaccard": _of_counts(lambda a, b, c, d: (b + c, a + b + c)),
    "dice": _of_counts(lambda a, b, c, d: (b + c, 2 * a + b + c)),
    "sokalsneath": _of_counts(lambda a, b, c, d: (2 * (b + c), a + 2 * (b + c))),
    "rogerstanimoto": _of_counts(lambda a, b, c, d: (2 * (b + c), a + d + 2 * (b + c))),
    "russellrao": _of_counts(lambda a, b, c, d: (b + c + d, a + b + c + d)),
    "yule": _of_counts(lambda a, b, c, d: (2 * b * c, a * d + b * c)),
}


def _operands(x, y, parameter):
    return _dual(oracle.wide(x)[:, None]), _dual(oracle.wide(y)[None]), _dual(oracle.wide(parameter))


def _varying(z, axes):
    """Makes a variable of each element on the last `axes` axes."""
    shape = z.value.shape[-axes:]
    steps = np.eye(np.prod(shape)).astype(oracle.Wide).reshape(*shape, -1)
    return Dual(z.value, z.slopes + steps)


def _evaluated(name, x, y, w, variables):
    """The distances and their slopes, which are 0 if the formula ignores the variables."""
    with np.errstate(all="ignore"):
        result = _FORMULAS[name](x, y, w)
    return result.value, np.broadcast_to(result.slopes, (*result.value.shape, variables))


def _as_the_cosine_takes(name, x, w):
    return x if name == "cosine" else _centred(x, w)


def distances(name, x, y, parameter):
    return _evaluated(name, *_operands(x, y, parameter), 1)[0]


def point_terms(name, x, y, parameter):
    """(n, m, d): each distance's derivative in its row of x. And (n, m): the size that the bound counts for it."""
    share_of_eps, d = np.finfo(np.float64).eps / oracle.eps(x.dtype), x.shape[-1]
    x, y, w = _operands(x, y, parameter)
    distance, terms = _evaluated(name, _varying(x, 1), y, w, d)
    if name == "braycurtis":
        return terms, (1 + distance) * oracle.norm(w.value) / (w * _abs(x + y)).sum().value
    apart = np.where(distance > 0, distance, 1)
    if name == "jensenshannon":
        return terms, (oracle.norm(terms) + np.sqrt(d) / x.sum().value) / apart
    if name == "haversine":
        return terms, oracle.norm(terms) + share_of_eps / (np.sin(apart) * np.cos(apart / 2))
    if name not in _COSINES:
        return terms, oracle.norm(terms)
    # Without weights this is 1 / ‖x‖.
    size = np.sqrt(w.value.max()) / _length(_as_the_cosine_takes(name, x, w), w).value[..., 0]
    return terms, np.broadcast_to(size, terms.shape[:2])


def parameter_terms(name, x, y, parameter):
    """The same, in the elements of w, V or VI."""
    x, y, w = _operands(x, y, parameter)
    distance, terms = _evaluated(name, x, y, _varying(w, parameter.ndim), parameter.numel())
    if name == "braycurtis":
        parts = oracle.norm((x - y).value) + distance * oracle.norm((x + y).value)
        return terms, parts / (w * _abs(x + y)).sum().value
    if name not in _COSINES:
        return terms, oracle.norm(terms)
    # A cosine's error is absolute here too. A weight multiplies a feature's square in each unit vector.
    rows = [_as_the_cosine_takes(name, side, w) for side in (x, y)]
    return terms, sum(oracle.norm((row / _length(row, w)).value ** 2) for row in rows) / 2
