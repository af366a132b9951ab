"""Peak memory, as Linux counts it, so that native scratch is included."""

import ctypes
import re
from pathlib import Path


def _status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(call):
    """How far resident memory rises during the call. Warm it up first: a lazy import would count."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that earlier tests freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    call()
    return _status_mib("VmHWM") - before
