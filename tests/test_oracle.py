"""The shared assertions reject what they should."""

import math

import numpy as np
import pytest
import torch
from oracle import INF, assert_relative


def check(found, expected):
    assert_relative(torch.tensor([found]), np.array([expected], np.longdouble))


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
