"""Triton's caches, in memory and on disk, tell apart the functions that reach a kernel as compile-time values."""

import importlib.util
import sys

import pytest
import torch

import pairkit as pk
from pairkit import _backends
from pairkit._pairs import measures, terms
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

if not _backends.HAS_TRITON or _backends.INTERPRETED:
    pytest.skip("needs Triton's compiler", allow_module_level=True)

from gpu.offline import compiling_for

from pairkit._backends.triton import spec, storing
from pairkit._backends.triton.measures import MEASURES, MeasureCode
from pairkit._backends.triton.reductions import dense
from pairkit._backends.triton.terms import TERMS, TermCode, term_code

# An edit changes only `helper`: the functions that kernels are given keep their names, lines and text.
SOURCE = """
import triton
import triton.language as tl

@triton.jit
def helper(x):
    return x + {number}

@triton.jit
def evaluate(pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr):
    return helper(tl.load(pairs.own) - tl.load(pairs.partners)), 0

@triton.jit
def parts(u, shape, T: tl.constexpr, S: tl.constexpr):
    return u, helper(u), u, u

@triton.jit
def store(result, values, entry, i, j, inside, n, m, TRIANGLE: tl.constexpr):
    tl.store(result + i * m + j, helper(values), inside)
"""
# As they appear in PTX.
BITS = {3.0: "0f40400000", 5.0: "0f40A00000"}


@pytest.fixture
def compile_with(tmp_path, monkeypatch):
    """Loads the source anew, as another process would, and compiles a kernel with one of its functions."""
    monkeypatch.setitem(spec.TILES, "kernel", spec.Tile(1, 32, 1))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    x, profile = Points(torch.ones(2, 2)), terms.Profile((terms.Negated(),), torch.ones(1, 3))
    operation = Operation(x, x, ALL, measures.Dot(), profile, DENSE, torch.float32)

    def compiled(stage, number):
        path = tmp_path / f"with_{number}.py"
        path.write_text(SOURCE.format(number=number))
        found = importlib.util.spec_from_file_location("edited", path)
        module = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        if stage == "measure":
            code = MeasureCode(module.evaluate, None, needs_float64=lambda measure: False)
            monkeypatch.setitem(MEASURES, measures.Dot, code)
        elif stage == "term":
            monkeypatch.setitem(TERMS, terms.Negated, lambda term, eps: TermCode(module.parts))
            term_code.cache_clear()
        with compiling_for(80) as kernels:
            storing.store_tiles(operation, torch.empty(2, 2), module.store if stage == "reduction" else dense._store)
        return kernels[0]

    yield compiled
    term_code.cache_clear()


@pytest.mark.parametrize("stage", ["measure", "term", "reduction"])
def test_the_keys_follow_the_source(compile_with, stage):
    first, edited = compile_with(stage, 3.0), compile_with(stage, 5.0)
    assert BITS[3.0] in first.ptx and BITS[5.0] not in first.ptx
    assert BITS[5.0] in edited.ptx and BITS[3.0] not in edited.ptx
    assert first.disk_key != edited.disk_key
    storing.store_kernel.device_caches.clear()
    assert compile_with(stage, 3.0).disk_key == first.disk_key


def test_sets_have_a_kernel_of_their_own_whatever_their_sizes():
    x = torch.ones(4, 2)
    with compiling_for(80) as kernels:
        for points in (x, pk.Ragged(x, batch=[0, 0, 0, 1]), pk.Ragged(x, batch=[0, 0, 1, 2])):
            pk.farthest_points(points, 2)
    whole, two_sets, three_sets = [kernel.disk_key for kernel in kernels]
    assert whole != two_sets == three_sets


def test_no_two_products_share_a_key():
    x, profile = Points(torch.ones(2, 3)), terms.Profile((terms.Exponential(),) * 3, torch.ones(3, 3))

    def key(measure, width, count):
        factors = measures.Factor(measure, width, count), measures.Factor(measures.Dot(), 3 - width, 3 - count)
        operation = Operation(x, x, ALL, measures.Factors(factors), profile, DENSE, torch.float32)
        return repr(spec.specify(operation, "kernel"))

    squared = measures.Squared()
    assert len({key(squared, 1, 1), key(measures.Cityblock(), 1, 1), key(squared, 2, 1), key(squared, 1, 2)}) == 4


def test_no_two_measures_or_terms_share_a_key():
    records = [terms.Exponential(), terms.Constant(), terms.RationalQuadratic(), terms.Negated()]
    records += [terms.Power(1), terms.Power(2)]
    records += [terms.Matern(order) for order in range(terms.HIGHEST_MATERN_ORDER + 1)]
    codes = [*MEASURES.values(), *[term_code(term, 2.0**-23) for term in records]]
    assert len({repr(code) for code in codes}) == len(codes)
