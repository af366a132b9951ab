"""Puts Python functions in the place of the kernels of torch's own operators, and takes them out again."""

import collections
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes

# Takes an operator's arguments. Returns its result, or None to leave the call to torch.
Override: TypeAlias = Callable[..., Tensor | None]

# Inference mode skips the autograd keys.
_DEVICE_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
# This one comes before any transform has begun its work, while an autograd.Function can still be applied.
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
# A composite kernel does not read its key set.
_ANY_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)


@functools.cache
def _stock(name: str, key: str) -> Callable[..., Tensor]:
    """Torch's kernel, so long as the first call for it comes before ours is installed."""
    return torch.library.get_kernel(f"aten::{name}", key).call_boxed


def composite(name: str, *arguments: Any) -> Tensor:
    """Torch's definition of one of its operators in terms of others."""
    return _stock(name, "CPU")(_ANY_KEYS, *arguments)


def _kernel(override: Override, stock: Callable[..., Tensor], key: str) -> Callable[..., Tensor]:
    in_transform = modes.in_transform

    def on_device(*arguments: Any) -> Tensor:
        result = None if in_transform() else override(*arguments)
        return stock(_ANY_KEYS, *arguments) if result is None else result

    def before_transforms(keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
        result = override(*arguments)
        return stock(keys, *arguments) if result is None else result

    return modes.hidden_from_dynamo(before_transforms if key == _TRANSFORM_KEY else on_device)


class Overrides:
    """Of composite operators, by name. `tag` keeps the graphs compiled with them apart from torch's in its caches."""

    def __init__(self, always: Mapping[str, Override], in_transforms: Mapping[str, Override], tag: str) -> None:
        self._overrides = {(name, key): always[name] for name in always for key in (*_DEVICE_KEYS, _TRANSFORM_KEY)}
        self._overrides |= {(name, _TRANSFORM_KEY): in_transforms[name] for name in in_transforms}
        self._tag = tag
        self._lock = threading.Lock()
        self._installed: tuple[torch.library.Library, Callable[[], None]] | None = None
        # Torch would free a removed kernel while another thread is inside it, waiting for the GIL.
        self._removed: collections.deque[list[Any]] = collections.deque(maxlen=256)

    def switch(self, on: bool) -> bool:
        """Returns whether they were on."""
        with self._lock:
            installed = self._installed
            if on and installed is None:
                self._installed = self._install(), modes.tag_compiled_graphs(self._tag)
            elif not on and installed is not None:
                self._installed = None
                self._remove(*installed)
            else:
                return on
            for name, _ in self._overrides:
                modes.forget_dispatch(name)
            return not on

    def _install(self) -> torch.library.Library:
        # All are made first: a kernel for one key changes what torch has for another.
        kernels = {place: _kernel(override, _stock(*place), place[1]) for place, override in self._overrides.items()}
        library = torch.library.Library("aten", "IMPL")
        for (name, key), kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=key == _TRANSFORM_KEY, allow_override=True)
        return library

    def _remove(self, library: torch.library.Library, untag: Callable[[], None]) -> None:
        self._removed.append([torch.library.get_kernel(f"aten::{name}", key) for name, key in self._overrides])
        modes.unregister(library)
        untag()
