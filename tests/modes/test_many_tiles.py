"""Every operation at a size that takes several tiles and threads. The other tests of modes fit in one tile."""

import torch
from operations import inputs
from torch.testing import assert_close


def test_values_and_gradients(operation, threads):
    arguments = inputs(requires_grad=True, n=300, m=500)
    ours, expected = operation.ours(*arguments), operation.naive(*arguments)
    assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    assert_close(*[torch.autograd.grad(y, arguments, upstream, materialize_grads=True) for y in (ours, expected)])
