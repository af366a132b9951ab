"""The measure that the memory tests rely on."""

import pytest
import torch
from footprint import peak_mib


def temporaries(count, mib):
    def call():
        for _ in range(3):
            held = [torch.ones(int(mib * 2**18)) for _ in range(count)]
            held.clear()

    call()
    return call


@pytest.mark.parametrize(("count", "mib"), [(0, 0), (1, 20), (3, 8), (2000, 1 / 64)])
def test_memory_counts_though_it_was_used_before_and_is_freed_after(count, mib):
    assert peak_mib(temporaries, count, mib) == pytest.approx(count * mib, abs=2)
