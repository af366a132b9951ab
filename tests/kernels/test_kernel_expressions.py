"""Random sums, products and choices of columns, in every operation that takes a kernel."""

import algebra_checks as checks
import numpy as np
import oracle
import pytest
import torch
from algebra_oracle import decaying, energy, learned, periodic, polynomial
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_oracle import mmd_weights
from oracle import FLOATS, assert_within, wide
from torch.testing import assert_close

import pairkit as pk

NAMES = ["RBF", "Laplacian", "Matern 0.5", "Matern 2.5", "RationalQuadratic 0.125"]
WIDTH = 4


@st.composite
def parameters(draw, width=None):
    """One for each of so many features, or a single one."""
    numbers = st.sampled_from([0.7, 1.0, 1.9, 3.3])
    values = draw(numbers if width is None else numbers | st.lists(numbers, min_size=width, max_size=width))
    return learned(values) if draw(st.booleans()) else values


@st.composite
def expressions(draw, decays, width=WIDTH, depth=3):
    kind = draw(st.sampled_from(["*", "*", "+", "on", "scale", "constant", "leaf"])) if depth else "leaf"
    if kind == "leaf":
        name = draw(st.sampled_from([*NAMES, "Periodic", *([] if decays else ["Polynomial", "Energy"])]))
        if name in NAMES:
            return decaying(name, draw(parameters(width)))
        if name == "Periodic":
            return periodic(draw(parameters(width)), draw(parameters(width)))
        return energy() if name == "Energy" else polynomial(draw(st.integers(1, 3)))
    if kind == "on":
        listed = st.lists(st.integers(-width, width - 1), min_size=1, max_size=3)
        columns = draw(listed | st.sampled_from([slice(None, None, -1), slice(None, None, 2), slice(-2, None)]))
        return draw(expressions(decays, len(np.arange(width)[columns]), depth - 1)).on(columns)
    first = draw(expressions(decays, width, depth - 1))
    second = draw(parameters() if kind in ("scale", "constant") else expressions(decays, width, depth - 1))
    return first * second if kind in ("*", "scale") else first + second


@pytest.mark.parametrize("check", checks.EVERY, ids=lambda check: check.__name__)
@settings(max_examples=10)
@given(data=st.data(), dtype=st.sampled_from(FLOATS), n=st.sampled_from([19, 2, 1]), m=st.sampled_from([21, 3]))
def test_values_and_gradients(engine, check, data, dtype, n, m):
    torch.manual_seed(0)
    twin = data.draw(expressions(decays=check is checks.check_logsumexp))
    check(twin, *oracle.sample("plain", n, m, WIDTH, dtype))


@settings(max_examples=20)
@given(twin=expressions(decays=False))
def test_a_kernel_is_a_value_that_its_repr_makes_again(twin):
    fixed = pk.Learnable(twin.kernel).requires_grad_(False).kernel
    x = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH) ** 3
    assert_close(fixed(x), twin.kernel(x), rtol=1e-4, atol=1e-5)
    text = repr(twin.kernel).replace(", dtype=torch.float64", "").replace(", requires_grad=True", "")
    of_numbers = eval(" ".join(text.split()), vars(pk) | {"tensor": lambda values, **_: values})
    again = eval(repr(of_numbers), vars(pk))
    assert (again, hash(again), repr(again)) == (of_numbers, hash(of_numbers), repr(of_numbers))
    assert_close(again(x), twin.kernel(x))


def seasonal():
    trend = decaying("Matern 2.5", learned([1.5, 2.5])).on([0, 2]) * learned(1.3)
    return (trend + 0.5) * periodic(learned(1.2), learned(2.7)).on([1]) * decaying("RBF", 3.0) + learned(0.2)


def test_grouped_mmd2(engine):
    twin, z = seasonal(), torch.randn(30, 3, dtype=torch.float64, requires_grad=True)
    groups, strata = torch.arange(30) % 3, torch.arange(30) // 18
    weights = np.zeros((30, 30), oracle.Wide)
    for stratum in (0, 1):
        shares = [wide((groups == group) & (strata == stratum)) for group in range(3)]
        for first, second in [(0, 1), (0, 2), (1, 2)]:
            signed = shares[first] / shares[first].sum() - shares[second] / shares[second].sum()
            weights += np.outer(signed, signed)
    exact, result = twin.exact(z), pk.grouped_mmd2(z, groups, twin.kernel, strata=strata)
    assert_within(result, (weights * exact.centred).sum(), 32 * 2.0**-52 * (np.abs(weights) * exact.size).sum())
    checks.assert_gradients(twin, exact, result, weights, z)


def test_mmd_test(engine):
    twin, x, y = seasonal(), torch.randn(30, 3), torch.randn(25, 3) + 2
    exact, weights = twin.exact(torch.cat([x, y])), mmd_weights(30, 25, unbiased=True)
    statistic, pvalue = pk.mmd_test(x, y, twin.kernel, permutations=99)
    assert_within(statistic, (weights * exact.value).sum(), 32 * 2.0**-23 * (np.abs(weights) * exact.size).sum())
    assert pvalue == pytest.approx(0.01)


def test_gp_log_likelihood(engine):
    twin, (x, y) = seasonal(), torch.randn(40, 4, dtype=torch.float64).split([3, 1], -1)
    x, y = x.clone().requires_grad_(), y.squeeze(-1)
    exact = twin.exact(x)
    covariance = torch.from_numpy(exact.value.astype(float) + 0.5 * np.eye(40)).requires_grad_()
    expected = torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y)
    result = pk.gp_log_likelihood(x, y, twin.kernel, 0.5)
    assert_close(result, expected, rtol=1e-12, atol=0)
    # The pulls come from an inverse, and are as far off as its condition number allows.
    pulls, counts = wide(torch.autograd.grad(expected, covariance)[0]), torch.linalg.cond(covariance).item()
    checks.assert_gradients(twin, exact, result, pulls, x, counts=counts)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, y, v, kernel: pk.kernel_matmul(x, y, v, kernel),
        lambda x, y, v, kernel: pk.kernel_logsumexp(x, y, kernel, bias=v),
        lambda x, y, v, kernel: pk.mmd2(x, y, kernel, y_weights=v),
    ],
    ids=["kernel_matmul", "kernel_logsumexp", "mmd2"],
)
def test_ragged_sets_padded_with_nan(engine, operation):
    twin, sizes = seasonal(), [(9, 4), (2, 7), (5, 5)]
    x, y, v = (torch.rand(3, *shape, dtype=torch.float64) for shape in [(9, 3), (7, 3), (7,)])
    for entry, (n, m) in enumerate(sizes):
        x[entry, n:] = y[entry, m:] = v[entry, m:] = torch.nan
    leaves = x.requires_grad_(), y.requires_grad_(), *twin.parameters
    ragged = [pk.Ragged(side, lengths=lengths) for side, lengths in zip((x, y), torch.tensor(sizes).T, strict=True)]
    found = operation(*ragged, v, twin.kernel)
    found = torch.cat([row.view(-1)[:n] for row, (n, _) in zip(found, sizes, strict=True)])
    alone = [operation(x[b, :n], y[b, :m], v[b, :m], twin.kernel).view(-1) for b, (n, m) in enumerate(sizes)]
    assert_close(*[(one, torch.autograd.grad(one.sin().sum(), leaves)) for one in (found, torch.cat(alone))])
