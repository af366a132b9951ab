"""Batches and modes for CACM's penalties, shared by the tests with and without DoWhy."""

import itertools
from typing import NamedTuple

import pytest
import torch

GAMMA = 0.125
each_mode = pytest.mark.parametrize(
    ("conditional", "E_conditioned", "E_eq_A"), list(itertools.product([False, True], repeat=3))
)


class Batch(NamedTuple):
    """Each field has a tensor for each environment."""

    logits: list
    attributes: list
    targets: list


def batch(sizes=(12, 12, 12), attribute=None, target=None):
    """`attribute` and `target` make an environment's labels from its index and its size."""

    def labels(make):
        return [make(index, size) if make else torch.randint(3, (size,)) for index, size in enumerate(sizes)]

    return Batch([torch.randn(size, 3).double().requires_grad_() for size in sizes], labels(attribute), labels(target))


def _alone_in_its_class():
    logits, attributes, targets = batch()
    return Batch(logits, [a * (y > 0) for a, y in zip(attributes, targets, strict=True)], targets)


def _equal_rows():
    logits, attributes, targets = batch()
    return Batch([torch.ones_like(z, requires_grad=True) for z in logits], attributes, targets)


BATCHES = {
    "plain": batch,
    "different sizes": lambda: batch((1, 30, 7)),
    "one environment": lambda: batch((15,)),
    "float attributes": lambda: batch(attribute=lambda _, n: torch.tensor([-0.5, 0.25, 0.3])[torch.randint(3, (n,))]),
    "boolean attributes": lambda: batch(attribute=lambda _, n: torch.rand(n) < 0.5),
    "attributes of two types": lambda: batch(
        attribute=lambda e, n: torch.ones(n) if e else 2**24 + torch.arange(n) % 2
    ),
    "columns": lambda: batch((9, 9), *[lambda _, n: torch.randint(2, (n, 1))] * 2),
    "the attribute is the environment": lambda: batch(attribute=lambda e, n: torch.full((n,), float(e))),
    "missing classes": lambda: batch(target=lambda e, n: (e + 1) * torch.randint(3, (n,))),
    "strata with one group": _alone_in_its_class,
    "pairs at distance 0": _equal_rows,
    "no pairs within a class": lambda: batch((4, 4), target=lambda e, n: 4 * e + torch.arange(n)),
    "no pairs": lambda: batch((5,), attribute=lambda _, n: torch.zeros(n)),
}


def penalty(regularizer, data, conditional, E_eq_A):
    if conditional:
        return regularizer.conditional_reg(data.logits, data.attributes, [data.targets], len(data.logits), E_eq_A)
    return regularizer.unconditional_reg(data.logits, data.attributes, len(data.logits), E_eq_A)


def assert_same(ours, expected, inputs):
    """Values and gradients. Without a pair, both are the integer 0."""
    assert type(ours) is type(expected)
    torch.testing.assert_close(ours, expected, rtol=1e-12, atol=1e-12)
    if isinstance(expected, torch.Tensor):
        gradients = [torch.autograd.grad(value, inputs, materialize_grads=True) for value in (ours, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)
