"""Data that is hard to search, and what a search does with it."""

import oracle
import torch
from oracle import INF

from pairkit import _native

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


def work_of(call):
    """The pairs that each step of a search handled, and the rows that were prepared."""
    _native.module.take_tally()
    call()
    return _native.module.take_tally()


def has_screen():
    return _native.module.BYTE_PRODUCTS != "none"


def assert_same(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, equal_nan=True)
