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

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
# For inference mode, which skips those. A kernel at a device's own key would stop export from decomposing the operator.
_LAST_KEY = "BackendSelect"
# This one comes before any transform has begun its work, while an autograd.Function can still be applied.
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"
# A composite kernel does not read its key set, and small calls would notice being handed one.
_ANY_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)


@functools.cache
def _stock(name: str, key: str) -> Callable[..., Tensor]:
    """Torch's kernel, so long as the first call for it comes before ours is installed."""
    return torch.library.get_kernel(f"aten::{name}", key).call_boxed


def composite(name: str, *arguments: Any) -> Tensor:
    """Torch's definition of one of its operators in terms of others."""
    return _stock(name, "AutogradCPU")(_ANY_KEYS, *arguments)


def _below_last_key(name: str, keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
    return modes.redispatch(name, keys.remove(torch.DispatchKey.BackendSelect), *arguments)


def _kernel(override: Override, name: str, key: str) -> Callable[..., Tensor]:
    stock = functools.partial(_below_last_key, name) if key == _LAST_KEY else _stock(name, key)
    in_transform, is_first = modes.in_transform, key == _TRANSFORM_KEY

    def without_keys(*arguments: Any) -> Tensor:
        result = None if in_transform() else override(*arguments)
        return stock(_ANY_KEYS, *arguments) if result is None else result

    def with_keys(keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
        result = None if not is_first and in_transform() else override(*arguments)
        return stock(keys, *arguments) if result is None else result

    return modes.hidden_from_dynamo(without_keys if key in _AUTOGRAD_KEYS else with_keys)


class Overrides:
    """Of composite operators, by name. `tag` keeps the graphs compiled with them apart from torch's in its caches."""

    def __init__(self, always: Mapping[str, Override], in_transforms: Mapping[str, Override], tag: str) -> None:
        keys = (*_AUTOGRAD_KEYS, _LAST_KEY, _TRANSFORM_KEY)
        self._overrides = {(name, key): always[name] for name in always for key in keys}
        self._overrides |= {(name, _TRANSFORM_KEY): in_transforms[name] for name in in_transforms}
        self._always, self._tag = always, tag
        self._lock = threading.Lock()
        self._installed: tuple[torch.library.Library, list[Callable[[], None]]] | None = None
        # Torch would free a removed kernel while another thread is inside it, waiting for the GIL.
        self._removed: collections.deque[list[Any]] = collections.deque(maxlen=256)

    def switch(self, on: bool) -> bool:
        """Returns whether they were on."""
        with self._lock:
            installed = self._installed
            if on and installed is None:
                undoings = [modes.decompose_for_onnx(name, override) for name, override in self._always.items()]
                self._installed = self._install(), [*undoings, modes.tag_compiled_graphs(self._tag)]
            elif not on and installed is not None:
                self._installed = None
                self._remove(*installed)
            else:
                return on
            for name, _ in self._overrides:
                modes.forget_dispatch(name)
            return not on

    def _install(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        for (name, key), override in self._overrides.items():
            kernel = _kernel(override, name, key)
            library.impl(name, kernel, key, with_keyset=key not in _AUTOGRAD_KEYS, allow_override=True)
        return library

    def _remove(self, library: torch.library.Library, undoings: list[Callable[[], None]]) -> None:
        self._removed.append([torch.library.get_kernel(f"aten::{name}", key) for name, key in self._overrides])
        modes.unregister(library)
        for undo in undoings:
            undo()
