"""What the tests of sinkhorn_divergence share."""

import torch
from cloud_cases import sets_of
from torch.testing import assert_close

import pairkit as pk

BLUR, TIGHT = 0.3, 1e-10


def ours(x, y, a=None, b=None, blur=BLUR, tol=TIGHT, **settings):
    return pk.sinkhorn_divergence(x, y, blur, x_weights=a, y_weights=b, tol=tol, **settings)


def weights_of(sets):
    return [(torch.rand(len(points), dtype=torch.float64) + 0.1).requires_grad_() for points in sets]


def weighted_pair():
    sets = [*sets_of([7]), *sets_of([5], shift=0.3)]
    return *sets, *weights_of(sets)


def agree(found, expected, atol=1e-8):
    assert_close(found, expected, rtol=0, atol=atol, equal_nan=True, check_dtype=False)
