"""Reports how pairkit is set up."""

import platform

import torch

from pairkit import _backends, _native

VERSION = "0.2.0"


def show_config() -> None:
    """Prints how pairkit is set up, for a bug report or a benchmark.

    It shows the versions of pairkit, torch, Python and Triton; the CPU's instruction set that is in use, and the
    instructions with which searches multiply bytes; the thread count; the back ends, and the one that is forced; and
    the number of CUDA devices.

    Examples:
        >>> pk.show_config()
        pairkit: ...
    """
    print(f"pairkit: {VERSION}")
    print(f"torch: {torch.__version__}")
    print(f"Python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"instruction set: {_native.isa} (this CPU runs {', '.join(_native.supported())})")
    print(f"products of bytes: {_native.module.BYTE_PRODUCTS}")
    print(f"threads: {torch.get_num_threads()}")
    print(f"back ends: {', '.join(_backends.NAMES)} (forced: {_backends.forced() or 'none'})")
    print(f"Triton: {_triton_version()}")
    print(f"CUDA devices: {torch.cuda.device_count()}")


def _triton_version() -> str:
    if not _backends.HAS_TRITON:
        return "not installed"
    import triton

    return triton.__version__ + " (interpreted)" * _backends.INTERPRETED
