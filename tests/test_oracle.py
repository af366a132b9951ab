"""The oracle is wider than float64, and the shared assertions reject what they should."""

import math
import sys

import numpy as np
import pytest
import torch
from oracle import INF, Wide, assert_relative, distances, matmul, norm, wide


@pytest.mark.parametrize("p", [1, 2, 3, INF])
def test_the_oracle_has_more_digits_than_float64(p):
    gap = 2.0**-60
    assert abs((distances(torch.ones(1, 1), torch.tensor([[-gap]]), p)[0, 0] - 1) / gap - 1) < 0.25


@pytest.mark.parametrize("extreme", [sys.float_info.max, math.ulp(0)])
def test_the_oracle_has_more_range_than_float64(extreme):
    value = wide(torch.tensor([extreme], dtype=torch.float64))
    assert abs(norm(value**4) / extreme / extreme / extreme / extreme - 1) < 1e-18


@pytest.mark.parametrize("shape", [(4,), (5, 4)])
def test_matmul_takes_batches_and_transposes(shape):
    a, b = torch.randint(9, (2, 4, 3)).mT, torch.randint(9, shape).t()
    assert np.array_equal(matmul(wide(a), wide(b)), wide(a @ b))


def check(found, expected):
    assert_relative(torch.tensor([found]), np.array([expected], Wide))


@pytest.mark.parametrize(
    ("found", "expected"),
    [(1 + 1e-6, 1), (0.0, 0), (INF, 1e60), (-INF, -1e60), (INF, INF), (0.0, 1e-60), (0.0, 1e-40), (math.nan, math.nan)],
)
def test_a_right_value_passes(found, expected):
    check(found, expected)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        *[(math.nan, expected) for expected in (0, 1e-60, 1, 1e60, INF)],
        *[(1.0, expected) for expected in (1e-60, 1 + 1e-5, 1e60, INF, math.nan)],
        *[(INF, expected) for expected in (1e-60, 1e38, -1e60, -INF, math.nan)],
        (1e-40, 0),
    ],
)
def test_a_wrong_value_fails(found, expected):
    with pytest.raises(AssertionError):
        check(found, expected)
