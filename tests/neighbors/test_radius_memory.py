"""What `radius` takes beside its result."""

import pytest
import torch
from footprint import peak_mib
from oracle import INF
from search_cases import sample

import pairkit as pk
from pairkit._engine import listing


def too_many(kind, d):
    x = sample(kind, 200_000, 0, d)[0]
    pk.radius(x[:2000], r=0.1)
    listing._memory = lambda device: 2**30

    def call():
        with pytest.raises(MemoryError):
            pk.radius(x, r=INF)

    return call


@pytest.mark.parametrize(("kind", "d"), [("plain", 3), ("plain", 24), ("all equal", 3)])
def test_too_large_a_result_is_never_built(kind, d):
    assert peak_mib(too_many, kind, d) < 128


def searching(n, m, d, r):
    x, y = torch.rand(n, d), torch.rand(m, d)
    pk.radius(x[:9], y[:2000], r=r)
    return lambda: pk.radius(x, y, r=r)


@pytest.mark.parametrize(("n", "m", "d", "r"), [(300_000, 300_000, 3, 0.029), (100, 100_000, 20, INF)])
def test_memory(n, m, d, r):
    pairs = len(searching(n, m, d, r)().indices)
    assert (
        peak_mib(searching, n, m, d, r)
        < (2 * (12 * pairs + 8 * n) + (3 if d <= 8 else 0.3) * (n + m) * d * 4) / 2**20 + 32
    )


def capped():
    x, y = torch.rand(512, 16), torch.rand(50_000, 16)
    pk.radius(x[:9], y[:2000], r=1)
    return lambda: pk.radius(x, y, r=10, max_neighbors=5000)


def with_gradients():
    x = torch.rand(100_000, 3, requires_grad=True)
    pk.radius(x[:2000], r=0.1).distances.sum().backward()
    return lambda: pk.radius(x, r=0.054).distances.sum().backward()


def test_memory_with_gradients():
    assert peak_mib(with_gradients) < 2 * 12 * 6_000_000 / 2**20 + 32


def test_a_cap_of_thousands_takes_32_mib_more_for_each_thread():
    assert peak_mib(capped) < 2 * 12 * 512 * 5000 / 2**20 + 32 + 2 * 32
