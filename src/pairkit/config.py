"""Reports how pairkit is set up."""

import platform

import torch

from pairkit import _backends, _native

VERSION = "0.1.0"


def show_config() -> None:
    """Print the versions, the instruction set in use, the thread count and the back ends.

    >>> pk.show_config()  # doctest: +ELLIPSIS
    pairkit: ...
    """
    print(f"pairkit: {VERSION}")
    print(f"torch: {torch.__version__}")
    print(f"Python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"instruction set: {_native.isa} (this CPU runs {', '.join(_native.supported())})")
    print(f"threads: {torch.get_num_threads()}")
    print(f"back ends: {', '.join(_backends.NAMES)} (forced: {_backends.forced() or 'none'})")
