"""What is kept on a CUDA device between calls: it must suit every stream and graph, and never wait for the device."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk
from pairkit._dispatch import constants, modes
from pairkit._kernels import prepared
from pairkit.statistics import _mmd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

CACHES = constants._kept, prepared._fixed, _mmd._kept_contrast
CALLS = {
    "numbers": lambda x, y: (2 * pk.RBF(3.0) + pk.Matern(2.0))(x, y),
    "a list": lambda x, y: pk.RBF([1.0, 2.0, 3.0, 4.0, 5.0])(x, y),
    "a tensor": lambda x, y: pk.Matern(x[0, :1].abs() + 1)(x, y),
    "a product": lambda x, y: ((pk.RBF(3.0) + 1) * pk.Matern([2.0, 3.0]).on([3, 0]))(x, y),
    "a merged product": lambda x, y: (pk.RBF(3.0) * pk.RBF(2.0).on(0))(x, y),
    "Periodic": lambda x, y: pk.Periodic(3.0, period=x[0, :1].abs() + 1)(x, y),
    "diag": lambda x, y: (pk.Polynomial(1) * pk.Periodic(period=2.0)).diag(x),
    "kernel_matmul": lambda x, y: pk.kernel_matmul(x, y, y, pk.RBF(3.0)),
    "kernel_logsumexp": lambda x, y: pk.kernel_logsumexp(x, y, pk.RBF(3.0)),
    "small mmd2": lambda x, y: pk.mmd2(x[:100], y[:90], pk.RBF(gamma=0.1), unbiased=True),
    "large mmd2": lambda x, y: pk.mmd2(x, y, pk.RBF(gamma=0.1)),
}


def forget():
    for cache in CACHES:
        cache.cache_clear()


@pytest.fixture
def points():
    forget()
    return torch.randn(700, 5, device="cuda"), torch.randn(900, 5, device="cuda") + 1


@contextlib.contextmanager
def behind_a_busy_stream(checks=True):
    """Fails if the block waits for the work before it."""
    torch.cuda._sleep(2_000_000_000)
    done = torch.cuda.current_stream().record_event()
    yield
    assert not (checks and done.query())


def test_the_handle_is_the_current_stream():
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert modes.current_stream(torch.cuda.current_device()) == stream.cuda_stream


@pytest.mark.parametrize("name", CALLS)
def test_a_first_call_does_not_wait(name, points):
    expected = CALLS[name](*points)
    with torch.inference_mode():
        CALLS[name](*points)
    forget()
    with behind_a_busy_stream():
        found = [CALLS[name](*points), CALLS[name](*points)]
        with torch.inference_mode():
            found.append(CALLS[name](*points))
    assert_close(found, [expected] * 3, rtol=0, atol=0)
    assert_close(expected.cpu(), CALLS[name](*[side.cpu() for side in points]))


@pytest.mark.parametrize("size", [3, 8192, 50_000])
def test_a_constant_outlives_its_host_memory(size, points):
    tables = [tuple([float(first + index) for index in range(size)]) for first in range(3)]
    # The allocators may wait when they grow.
    with behind_a_busy_stream(checks=False):
        for table in tables:
            constants.constant(table, points[0])
    forget()
    torch.cuda.synchronize()
    with behind_a_busy_stream():
        found = [constants.constant(table, points[0]) for table in tables]
    assert constants.constant(tables[0], points[0]) is found[0]
    assert [tuple(tensor.tolist()) for tensor in found] == tables


@pytest.mark.parametrize("name", CALLS)
def test_a_stream_does_not_read_what_another_has_yet_to_copy(name, points):
    expected, slow, fast = CALLS[name](*points), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    forget()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(500_000_000)
        late = CALLS[name](*points)
        kept = constants.constant((1.5,), points[0])
    with torch.cuda.stream(fast):
        early = CALLS[name](*points)
        assert constants.constant((1.5,), points[0]) is not kept
    torch.cuda.synchronize()
    assert_close([early, late], [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_capture_neither_reads_nor_fills_a_cache(name, is_warm, points):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = CALLS[name](*points)
    if not is_warm:
        forget()
    before = constants._kept.cache_info(), _mmd._kept_contrast.cache_info()
    with torch.cuda.graph(graph, stream=stream):
        captured = CALLS[name](*points)
    assert (constants._kept.cache_info(), _mmd._kept_contrast.cache_info()) == before
    with torch.cuda.stream(stream):
        assert_close(CALLS[name](*points), expected, rtol=0, atol=0)
        forget()
        # Takes over the memory that the caches gave up.
        others = [torch.full((64,), torch.nan, dtype=torch.float64, device="cuda") for _ in range(200)]
        graph.replay()
        assert_close(captured, expected, rtol=0, atol=0)
        assert all(other.isnan().all() for other in others)


def test_a_second_call_makes_nothing(points, monkeypatch):
    names = ["numbers", "kernel_matmul", "kernel_logsumexp", "small mmd2", "large mmd2"]
    for name in names:
        CALLS[name](*points)
    monkeypatch.setattr(prepared, "lower", None)
    monkeypatch.setattr(constants, "_copied", None)
    monkeypatch.setattr(constants, "_filled", None)
    for name in names:
        CALLS[name](*points)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("name", CALLS)
def test_each_device_has_its_own(name, points):
    expected = CALLS[name](*points)
    assert_close(CALLS[name](*[side.to("cuda:1") for side in points]), expected, check_device=False)
