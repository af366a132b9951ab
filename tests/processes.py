"""Fresh processes, and Ctrl-C, on any operating system."""

import gc
import multiprocessing
import signal
import sys
import threading

import pytest

if sys.platform == "linux":
    # This is cheap: each process is a fork of one server, which has done nothing but import.
    FRESH = multiprocessing.get_context("forkserver")
    # A program has one server, so this is the only list. DDP and torch.func load Dynamo.
    FRESH.set_forkserver_preload(["pairkit.distributed", "pytest", "hypothesis", "scipy.stats", "torch._dynamo"])
else:
    # Windows cannot fork, and the system libraries of macOS may crash in a fork.
    FRESH = multiprocessing.get_context("spawn")


def assert_ctrl_c_stops(endless_call):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    # On Windows, os.kill would end the process.
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    # An interrupt that arrives during a collection is raised in Hypothesis's callback, where Python ignores it.
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            endless_call()
    finally:
        timer.cancel()
        gc.enable()
        signal.signal(signal.SIGINT, previous)
