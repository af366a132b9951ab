"""Makes Triton's interpreter as unforgiving as a GPU, and faster.

It adds what the interpreter does not model: addresses outside the tensors, races, masked loads with no value
for the masked lanes, approximate and fused float32 instructions, the truncation of tensor cores, and bfloat16.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, TensorHandle

builder = interpreter.interpreter_builder


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _check_endings(arguments):
    """The rule in launch.py, for the tuples that could hold a stride of 1."""
    for argument in arguments:
        if isinstance(argument, tuple):
            nested = [item for item in argument if isinstance(item, tuple)]
            if nested and not all(item is None or isinstance(item, tuple) for item in argument):
                assert argument[-1] == 1, f"{type(argument).__name__} must end in a constant"
            _check_endings(nested)


class Memory:
    """The accesses of one launch."""

    def __init__(self, arguments):
        self.spans, self.writes = [], [np.empty((4, 0), np.int64)]
        self.barriers = 0
        for tensor in _tensors(arguments):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self.spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize))

    def read(self, addresses):
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(first <= low and high <= last for first, last in self.spans), "an access is out of bounds"

    def write(self, pointers, mask):
        live = np.broadcast_to(mask.data, pointers.data.shape)
        self.read(pointers.data[live])
        writer = np.broadcast_arrays(builder.grid_idx[0], self.barriers, np.flatnonzero(live))
        self.writes.append(np.stack([pointers.data[live].astype(np.int64), *writer]))

    def check_races(self):
        writes = np.concatenate(self.writes, 1)
        address, program, barriers, lane = np.diff(writes[:, writes[0].argsort(kind="stable")]) != 0
        assert not (~address & (program | (lane & ~barriers))).any(), "two threads write to one address"


def _approximate(result):
    """Two units in the last place off, in a direction that depends on the value alone. Powers of two stay exact."""
    if result.data.dtype != np.float32:
        return result
    bits = result.data.view(np.int32)
    inexact = np.isfinite(result.data) & (bits & 0x7FFFFF != 0) & (np.abs(result.data) > 1e-37)
    return TensorHandle((bits + inexact * np.where(bits & 4, 2, -2)).astype(np.int32).view(np.float32), result.dtype)


def _through_torch(handle, source, target):
    values = torch.from_numpy(handle.data.copy().view(np.uint8)).view(source).to(target)
    return values.view(torch.uint16).numpy() if target is torch.bfloat16 else values.numpy()


def _truncated(values, like, bits):
    unit = np.ldexp(1.0, np.frexp(like)[1] - bits)
    return np.trunc(values / unit) * unit


def truncating_product(left, right, total):
    """The roughest tensor cores that the bounds allow for: they cut eight products to 25 bits of the largest."""
    for first in range(0, len(right), 8):
        terms = left.T[first : first + 8, :, None] * right[first : first + 8, None, :]
        terms = np.concatenate([terms, total[None]])
        total = _truncated(terms, np.abs(terms).max(0), 25).sum(0)
        total = _truncated(total, total, 24).astype(np.float32)
    return total


def install(monkeypatch):
    plain, memory, patched = interpreter.InterpreterBuilder, None, set()

    def run(executor, *arguments, run=GridExecutor.__call__, **options):
        nonlocal memory
        memory = Memory(arguments)
        _check_endings(arguments)
        patched.clear()
        patched.add("pairkit")
        with np.errstate(all="ignore"):
            run(executor, *arguments, **options)
        memory.check_races()

    def load(pointers, mask, other, *rest):
        everything = mask.data.all()
        assert everything or other is not None, "a masked load leaves lanes undefined"
        memory.read(pointers.data if everything else pointers.data[mask.data])
        return plain.create_masked_load(builder, pointers, mask, other, *rest)

    def store(pointers, value, mask, *rest):
        memory.write(pointers, mask)
        return plain.create_masked_store(builder, pointers, value, mask, *rest)

    def atomic(operation, pointers, value, mask, *rest):
        assert value.data.dtype.kind == "i", "the order of these sums would change their bits"
        memory.read(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return plain.create_atomic_rmw(builder, operation, pointers, value, mask, *rest)

    def dot(a, b, c, precision, *rest):
        assert a.data.shape[-1] >= 32 // min(a.data.itemsize, 2)
        if a.dtype.scalar == tl.bfloat16:
            left, right = (_through_torch(side, torch.bfloat16, torch.float64) for side in (a, b))
            return TensorHandle(truncating_product(left, right, c.data), tl.float32)
        assert precision.name == "IEEE" or a.dtype.scalar == tl.int8
        return plain.create_dot(builder, a, b, c, precision, *rest)

    def barrier():
        memory.barriers += 1

    def fma(x, y, z):
        if z.data.dtype != np.float32:
            return plain.create_fma(builder, x, y, z)
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    def exp(x):
        if x.data.dtype != np.float32:
            return plain.create_exp(builder, x)
        return _approximate(TensorHandle(np.exp2(x.data * np.float32(np.log2(np.e))), x.dtype))

    def cast(source, target):
        if source.dtype.scalar == tl.bfloat16:
            data = _through_torch(source, torch.bfloat16, torch.float32)
            return plain.cast_impl(builder, TensorHandle(data, tl.float32), target)
        if target.scalar == tl.bfloat16:
            return TensorHandle(_through_torch(source, torch.float32, torch.bfloat16), tl.bfloat16)
        return plain.cast_impl(builder, source, target)

    def call(function, *arguments, call=InterpretedFunction.__call__, **options):
        # The interpreter patches the language again at each call, which takes most of its time.
        package = function.fn.__module__.partition(".")[0]
        if package in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(package)
        return call(function, *arguments, **options)

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which NumPy refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    replacements = {
        "create_masked_load": load,
        "create_masked_store": store,
        "create_atomic_rmw": atomic,
        "create_dot": dot,
        "create_fma": fma,
        "create_barrier": barrier,
        "create_rsqrt": lambda x: _approximate(plain.create_rsqrt(builder, x)),
        "create_exp": exp,
        "create_exp2": lambda x: _approximate(plain.create_exp2(builder, x)),
        "create_sqrt": lambda x: _approximate(plain.create_sqrt(builder, x)),
        "create_fdiv": lambda x, y: _approximate(plain.create_fdiv(builder, x, y)),
        "cast_impl": cast,
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(builder, name, replacement)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(GridExecutor, "__call__", run)
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
