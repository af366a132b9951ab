"""Peak memory, as Linux counts it, so that native scratch is included.

What a process holds depends on all that it has done, so each figure comes from a process of its own.
"""

import ctypes
import gc
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import FRESH

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _PR_SET_THP_DISABLE = -1, -3, 41


def skip_unless_measurable():
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("peak memory is measured with Linux's /proc and glibc's malloc")


def peak_mib(prepare, *arguments):
    """How far resident memory rises during a call, in a fresh process on two threads.

    `prepare(*arguments)` runs there first, unmeasured. It makes the inputs, makes a small call so that no lazy import
    counts, and returns the call to measure. It must be a module's own function, and the arguments must pickle.
    Fixtures do not reach it.
    """
    skip_unless_measurable()
    with ProcessPoolExecutor(1, FRESH, torch.set_num_threads, [2]) as pool:
        return pool.submit(peak_mib_here, prepare, *arguments).result()


def peak_mib_here(prepare, *arguments):
    """The same, for a process that is fresh already. It changes the allocator for good.

    The test that starts that process must call `skip_unless_measurable` first.
    """
    libc = ctypes.CDLL(None)
    # Left alone, malloc raises these as it goes, and then keeps freed blocks of up to 32 MiB.
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**16)
    # Whether the kernel has a huge page to give is chance.
    libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    gc.freeze()  # spares the collection below a walk over all of torch
    torch.manual_seed(0)
    call = prepare(*arguments)
    # The call must not hide in memory that the preparation has finished with.
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib()
    call()
    after = _status_mib()
    # Code is paged in when it first runs, in amounts that depend on the page cache.
    return after["VmHWM"] - before["VmRSS"] - (after["RssFile"] - before["RssFile"])


def _status_mib():
    sizes = re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {field: int(size) / 1024 for field, size in sizes}
