"""Counts what tensor code would ask of a device: its operations, its waits and its peak of memory."""

import weakref
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pairkit._dispatch import modes

_WAITS = ("_local_scalar_dense", "nonzero", "is_nonzero", "_linalg_check_errors")


class Launches(TorchDispatchMode):
    """It hides from pairkit, which would otherwise show it one operator. Meta tensors pass for a device's."""

    def __init__(self):
        super().__init__()
        self.names, self.peak, self._held = Counter(), 0, 0
        self._hidden = mock.patch.multiple(modes, _dispatch_modes=lambda: 0, is_plain=lambda tensor: True)

    @property
    def count(self):
        return self.names.total()

    @property
    def waits(self):
        return sum(self.names[name] for name in _WAITS)

    def __enter__(self):
        self._hidden.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._hidden.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name):
            self.names[name] += 1
        if name == "_local_scalar_dense" and args[0].is_meta:
            return args[0].new_ones((), device="cpu").item()
        result = function(*args, **kwargs or {})
        known = _storages([args, kwargs])
        for key, storage in _storages(result).items():
            if key not in known:
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(tree):
    found = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in found}
