"""Each test here runs in one other process, as the stand-in device cannot be uninstalled."""

import functools
from concurrent.futures import ProcessPoolExecutor

import pytest
import single_device
from processes import FRESH


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, FRESH, single_device.install)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    print(_worker().submit(single_device.run_test, pyfuncitem.function, arguments).result(), end="")
    return True


@pytest.fixture(scope="session", autouse=True)
def _stops_the_worker():
    yield
    _worker().shutdown()
