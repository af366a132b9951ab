import pytest

import pairkit as pk
from pairkit import _native

PASSES = {"forward": "forward", "backward": "backward", "enter": "forward", "enter_backward": "backward"}


@pytest.fixture
def accelerated():
    with pk.accelerate():
        yield


@pytest.fixture
def passes(monkeypatch):
    """Gains "forward" or "backward" whenever the native kernels compute one, by whichever route."""
    done = []

    def counted(name, function):
        def call(*arguments):
            result = function(*arguments)
            # The entry gives None for a call that it leaves to the usual route.
            if result is not None or not name.startswith("enter"):
                done.append(PASSES[name])
            return result

        return call

    for name in PASSES:
        monkeypatch.setattr(_native.module, name, counted(name, getattr(_native.module, name)))
    return done
