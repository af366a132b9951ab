"""Data that is hard to search, and what a search does with it."""

import oracle
import torch
from oracle import INF

from pairkit import _native
from pairkit._engine.request import run
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._pairs.operation import Operation
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE

METHODS = ["scan", "screen", "tree", "least two", "stream"]


def _randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def _with(points, share, value):
    points[torch.rand(len(points)) < share] = value
    return points


def _holes(rows, d, value):
    return _randn(rows, d).masked_fill(torch.rand(rows, d) < 0.1 / d, value)


def _surface(rows, d, dtype):
    return (2 * torch.rand(rows, 2, dtype=torch.float64) @ _randn(2, d)).sin()


HARD = oracle.DATA | {
    "one huge feature": lambda rows, d, dtype: _randn(rows, d) * torch.tensor([1e6, *[1] * (d - 1)]),
    "outliers": lambda rows, d, dtype: _randn(rows, d) * _with(torch.ones(rows, 1), 0.02, 1e12),
    "grid": lambda rows, d, dtype: torch.randint(-2, 3, (rows, d)).double(),
    "line": lambda rows, d, dtype: _randn(rows, 1).sort(0).values * _randn(1, d) + 1,
    "surface": _surface,
    "sparse": lambda rows, d, dtype: _randn(rows, d) * (torch.rand(rows, d) < 1.5 / d),
    "all equal": lambda rows, d, dtype: _randn(1, d).repeat(rows, 1),
    "few distinct": lambda rows, d, dtype: torch.randint(-1, 2, (5, d)).double()[torch.randint(5, (rows,))],
    "some NaN": lambda rows, d, dtype: _holes(rows, d, torch.nan),
    "some inf": lambda rows, d, dtype: _holes(rows, d, INF) * (2 * torch.randint(2, (rows, 1)) - 1),
    "nearly all NaN": lambda rows, d, dtype: _with(_randn(rows, d), 0.99, torch.nan),
    **{
        f"padded with {value}": lambda rows, d, dtype, value=value: _with(_randn(rows, d), 0.5, value)
        for value in (0, 1e6, torch.nan, INF)
    },
}


def sample(kind, n, m, d, dtype=torch.float32):
    return HARD[kind](n + m, d, dtype).to(dtype).split([n, m])


def sides_of(x, y, p=2.0, metric=None, w=None):
    return compared(find_metric(p, metric), x, y, w, None, None, searching=True)


def by_sorting(x, y, k, **options):
    """It shares no code with the searches but the measure of one pair, which the oracle's tests hold."""
    first, second, measure, dtype = sides_of(x, y, **options)
    every = torch.arange((second or first).count).expand(first.count, -1)
    wide = torch.promote_types(first.data.dtype, torch.float32)
    distances, indices = run(Operation(first, second, Listed(every), measure, None, DENSE, wide)).sort(stable=True)
    if y is None:
        others = indices != torch.arange(first.count)[:, None]
        distances, indices = (part[others].view(*part.shape[:-1], -1) for part in (distances, indices))
    return distances[..., :k].to(dtype), indices[..., :k]


def among(ranked, k, mask=None, exclude=None):
    """The first k of each line of `by_sorting` that a mask and labels admit, and then inf and -1."""
    distances, indices = ranked
    is_out = torch.zeros_like(indices, dtype=torch.bool)
    if mask is not None:
        is_out |= ~mask.unsqueeze(-2).expand(*indices.shape[:-1], -1).gather(-1, indices)
    if exclude is not None:
        first, second = exclude if isinstance(exclude, tuple) else (exclude, exclude)
        is_out |= first.unsqueeze(-1) == second.unsqueeze(-2).expand(*indices.shape[:-1], -1).gather(-1, indices)
    order = is_out.byte().argsort(stable=True)
    return tuple(
        torch.nn.functional.pad(part.masked_fill(is_out, missing).gather(-1, order), (0, k), value=missing)[..., :k]
        for part, missing in ((distances, INF), (indices, -1))
    )


def cut_at(ranked, r, sort=False):
    """What `radius` gives, from lines of neighbors in order."""
    distances, indices = ranked
    if not sort:
        indices, order = indices.sort()
        distances = distances.gather(-1, order)
    inside = (distances <= (r[..., None] if isinstance(r, torch.Tensor) else r)) & (indices >= 0)
    return distances[inside], indices[inside], torch.nn.functional.pad(inside.sum(-1).flatten().cumsum(0), (1, 0))


def work_of(call):
    """The pairs that each step of a search handled, and the rows that were prepared."""
    _native.module.take_tally()
    call()
    return _native.module.take_tally()


def has_screen():
    return _native.module.BYTE_PRODUCTS != "none"


def assert_same(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, equal_nan=True)
