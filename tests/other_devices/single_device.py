"""A device with no float64, made of torch's slot for a private back end and the CPU's kernels.

Its tensors are plain, and not `is_cpu`. Making a float64 one raises, in backward and inside operators too. It adds up
sums one term at a time, which is the worst order that a real device could take. Installing it lasts for the process.
"""

import contextlib
import ctypes
import functools
import io
import math

import numpy as np
import pytest
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

# Torch knows the name once it is installed.
DEVICE = "single:0"
aten = torch.ops.aten
_CPU, _CPU_KERNEL = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION = 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(host):
    """The same memory, whose DLPack description is given another device."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError("the stand-in device has no float64")
    storage = host.untyped_storage()
    flat = host.as_strided((storage.nbytes() // host.itemsize,), (1,), 0) if storage.nbytes() else host.new_empty(1)
    capsule = torch.utils.dlpack.to_dlpack(flat)
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_EXTENSION
    tensor = torch.from_dlpack(capsule)
    tensor.untyped_storage().host = flat
    return aten.as_strided.default.redispatch(_CPU_KERNEL, tensor, host.shape, host.stride(), host.storage_offset())


def _on_host(value):
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            return value
        flat = value.untyped_storage().host
        flat = flat if flat.dtype is value.dtype else flat.view(value.dtype)
        return flat.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    return _CPU if isinstance(value, torch.device) else value


def _sum(tensor, dim=None, keepdim=False, *, dtype=None):
    result = torch.sum(tensor, dim, keepdim, dtype=dtype)
    if tensor.dtype is not torch.float32 or tensor.numel() <= result.numel() or not tensor.numel():
        return result
    dims = tuple(dim or range(tensor.ndim))
    terms = tensor.movedim(dims, tuple(range(len(dims)))).reshape(math.prod(tensor.shape[at] for at in dims), -1)
    with np.errstate(all="ignore"):
        return result.copy_(torch.from_numpy(np.add.accumulate(terms.detach().numpy())[-1]).view(result.shape))


def _run(operator, *args, **kwargs):
    if operator is not aten.copy_.default:
        # As on any device, only indices and single numbers may come from the host.
        strays = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_cpu and arg.ndim]
        assert not strays, f"{operator} was given tensors on two devices"
    hosts, named = _on_host(args), {name: _on_host(value) for name, value in kwargs.items()}
    # A number that torch had wrapped in a tensor arrives as a number again, which takes another overload.
    function = operator.overloadpacket if operator.name().endswith(".Tensor") else operator
    results = (_sum if operator is aten.sum.dim_IntList else function)(*hosts, **named)
    given = dict(zip(map(id, [*hosts, *named.values()]), [*args, *kwargs.values()], strict=True))

    def returned(result):
        if not isinstance(result, torch.Tensor):
            return [returned(item) for item in result] if isinstance(result, list) else result
        if (own := given.get(id(result))) is None:
            return _on_device(result)
        if own.shape != result.shape:
            own.data = _on_device(result)
        return own

    return tuple(map(returned, results)) if isinstance(results, tuple) else returned(results)


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        tensor.data = _on_device(torch.empty(size, dtype=tensor.dtype, device=_CPU))
    return tensor


@functools.cache
def install():
    torch.set_num_threads(1)
    _setup_privateuseone_for_python_backend("single")
    # Torch prints through float64, except on the devices that it knows to lack it.
    torch.Tensor.__repr__ = lambda tensor, plain=torch.Tensor.__repr__: plain(
        tensor.cpu() if type(tensor) is torch.Tensor else tensor
    )
    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
        own.impl(view.default, functools.partial(view.default.redispatch, _CPU_KERNEL), "PrivateUse1")
    own.impl("resize_", _resize, "PrivateUse1")
    # Torch would compose these of an allocation and a call with `out`, which takes twice as long.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        is_composed = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeExplicitAutogradNonFunctional")
        if name.startswith("aten::") and is_composed:
            operator = getattr(getattr(aten, packet), overload or "default")
            own.impl(operator, functools.partial(_run, operator), "PrivateUse1")
    own.impl("copy_", functools.partial(_run, aten.copy_.default), "PrivateUse1")
    return everything, own


def run_test(test, arguments):
    """Returns what it printed."""
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            test(**arguments)
        except pytest.fail.Exception as failure:  # which cannot be pickled
            raise AssertionError(str(failure)) from None
    return printed.getvalue()


def there(*tensors, grad=False):
    moved = [tensor.detach().to(DEVICE).requires_grad_(grad) for tensor in tensors]
    return moved[0] if len(moved) == 1 else moved
