"""Rows built so that every addition behind a cosine distance rounds the same way."""

import itertools
import math

import oracle
import pytest
import torch
from oracle import FLOATS, assert_within, eps

import pairkit as pk


def check(x, y, rows, epsilons):
    found = pk.cdist(x, y, metric="cosine")[:1, :rows]
    assert_within(found, 1 - oracle.cosines(x[:1], y[:rows]), epsilons * eps(x.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_pairs_far_from_the_centre_and_just_inside_the_guard(isa, dtype):
    for angle, share in itertools.product([0.75, 0.8, 0.9, 1.0, 1.05, 1.1, 1.15], [0.49, 0.99, 1.01]):
        x, y = torch.randn(128, 256, dtype=dtype), torch.zeros(128, 256, dtype=dtype)
        y[:, 0] = -1
        for row, side in ((x[0], 1), (y[1], -1)):
            row[:] = math.sqrt(share * eps(dtype))
            row[0], row[1] = math.cos(angle), side * math.sin(angle)
        # The sum's share of the 32 eps; normalising the rows may take the rest.
        check(x, y, 2, 24)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [256, 512, 2048])
def test_nearly_opposite_rows(engine, d, dtype):
    """The features that round the rows' lengths up are not those that round the distance down."""
    for most, some, step in itertools.product([0.49, 0.51], [0.49, 0.51], [16, 32, 64]):
        x = torch.full((1, d), math.sqrt(most * eps(dtype)), dtype=dtype)
        x[:, ::step] = math.sqrt(some * eps(dtype))
        x[:, 0] = 1
        y = -x
        y[:, -1] = 0.1
        check(x.expand(9, d), y.expand(16, d), 1, 32)
