"""Which of PyTorch's modes a call runs under. Every use of torch's private state is in this file."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

is_compiling = torch.compiler.is_compiling
in_transform = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd
is_jit_tracing = torch._C._is_tracing
outside_transforms = torch._C._DisableFuncTorch
has_function_mode = torch._C._is_torch_function_mode_enabled
# Takes sizes, strides and a dtype. It passes by the dispatcher, and so takes half as long as `torch.empty`.
allocate_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function")
_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def in_forward_mode() -> bool:
    """Inside ``forward_ad.dual_level`` or ``torch.func.jvp``, however deeply, on this thread or any other."""
    return forward_ad._current_level >= 0


def apply_outside_transforms(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The function's ``apply``, less the Python wrapper that looks for ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def asked_while_compiling(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def may_have_tangents(tensors: Iterable[Tensor | None]) -> bool:
    """In forward mode, whether these take part. Only plain tensors outside any transform can be ruled out."""
    if in_transform() or is_observed():
        return True
    return any(t is not None and (not is_plain(t) or forward_ad.unpack_dual(t).tangent is not None) for t in tensors)


def transforms_take_rules() -> bool:
    """Whether all active ``torch.func`` transforms can use an ``autograd.Function``."""
    kinds = torch._C._functorch.TransformType
    return all(level.key() in (kinds.Vmap, kinds.Grad) for level in torch._C._functorch.get_interpreter_stack())


def is_functionalizing() -> bool:
    if not in_transform():
        return False
    kind = torch._C._functorch.TransformType.Functionalize
    return any(level.key() == kind for level in torch._C._functorch.get_interpreter_stack())


def is_observed() -> bool:
    """Whether a compiler, tracer or dispatch mode must see each operation."""
    return is_compiling() or _dispatch_modes() > 0 or is_jit_tracing()


def is_exporting_onnx() -> bool:
    """Whether ``torch.onnx.export`` is recording this call."""
    # Torch's flags for compiling and for exporting hold for all threads. These three hold for one thread.
    return (_is_dynamo_tracing() or _dispatch_modes() > 0 or is_jit_tracing()) and _is_in_onnx_export()


@asked_while_compiling
def _is_in_onnx_export() -> bool:
    # Reading the attribute would import it.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_unwatched() -> bool:
    """Whether no mode is active but ordinary autograd."""
    return not (
        is_compiling() or forward_ad._current_level >= 0 or in_transform() or _dispatch_modes() or is_jit_tracing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, and nothing intercepts operations on it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing but ordinary autograd is watching, so that memory may be reused behind its back."""
    return is_unwatched() and all(tensor is None or is_plain(tensor) for tensor in tensors)


def is_differentiated(tensor: Tensor) -> bool:
    """False only if no derivative in this tensor is being taken."""
    return in_forward_mode() or is_pulled_back(tensor)


def is_pulled_back(tensor: Tensor) -> bool:
    """The same, for reverse mode alone."""
    if tensor.requires_grad:
        # An ONNX graph has no backward.
        return not is_exporting_onnx()
    if is_compiling():
        return in_transform()
    # Each transform wraps the tensor, and a wrapper knows only of its own level.
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and is_pulled_back(inner)


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be checked without a device synchronisation or a graph break."""
    return not is_observed() and tensor.is_cpu and is_plain(tensor)


def is_nowhere(mask: Tensor) -> bool:
    """True only if the mask can be read, and is false in every sample of every transform."""
    if is_observed():
        return False
    mask = torch.func.debug_unwrap(mask)
    if not is_readable(mask):
        return False
    with outside_transforms():
        return not mask.any()


def is_batched_cotangent(tensor: Tensor) -> bool:
    """Whether this comes from ``autograd.grad(is_grads_batched=True)``, whose vmap takes no custom rules."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what is kept for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_graph_retained() -> bool:
    """Inside a backward, whether it may run again."""
    return is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()


def is_tracked_leaf(tensor: Tensor) -> bool:
    """Whether this is a leaf that requires grad, or a view of one."""
    return tensor.requires_grad and (tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf))


def current_stream(device: int) -> int:
    """A CUDA device's, as a handle. ``torch.cuda.current_stream`` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def edit_count(tensor: Tensor) -> int:
    """Rises with every in-place edit of the tensor or its views."""
    return tensor._version


def takes_any_operator(tensor: Tensor) -> bool:
    """Whether pairkit's operators may stand in for torch's on this tensor.

    A subclass that dispatches has rules only for those that it knows. Fake tensors have them all, but only a graph of
    ``torch.compile`` is sure to run where pairkit is. One for ONNX gets their formulas.
    """
    if in_transform():
        tensor = torch.func.debug_unwrap(tensor)
    if tensor.is_nested:
        return False
    kind = type(tensor)
    if kind is Tensor or kind.__torch_dispatch__ is Tensor.__torch_dispatch__ or is_exporting_onnx():
        return True
    return (
        kind in (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
        and torch._guards.CompileContext.current_compile_id() is not None
        and not torch.compiler.is_exporting()
        # Pairkit compares sizes, which cannot be done with one that depends on the data.
        and all(type(size) is int or size.node.has_hint() for size in tensor.shape)  # type: ignore[attr-defined]
    )


def hidden_from_dynamo(function: _Callable) -> _Callable:
    """``torch.compiler.disable``, which would import Dynamo and slow each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def tag_compiled_graphs(tag: str) -> Callable[[], None]:
    """Adds to the keys of the compiler's caches on disk, until the result is called."""
    from torch.compiler import config

    # Assigning to the setting would hold for this thread alone.
    entry = config._config["cache_key_tag"]  # type: ignore[attr-defined]
    before, entry.env_value_force = entry.env_value_force, f"{config.cache_key_tag}+{tag}"
    return lambda: setattr(entry, "env_value_force", before)


def forget_dispatch(name: str) -> None:
    """Tracers remember which kernel of an aten operator serves each key."""
    getattr(torch.ops.aten, name).default._dispatch_cache.clear()


def decompose_for_onnx(name: str, decomposition: Callable[..., Tensor | None]) -> Callable[[], None]:
    """Offers it an aten operator's calls in exports to ONNX, until the result is called. Those skip C++ kernels."""
    operator, key = getattr(torch.ops.aten, name).default, torch.DispatchKey.CompositeImplicitAutograd
    stock = operator.py_kernels.get(key)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if is_exporting_onnx() and (result := decomposition(*args, **kwargs)) is not None:
            return result
        return operator._op_dk(key, *args, **kwargs) if stock is None else stock(*args, **kwargs)

    operator.py_kernels[key] = kernel
    return lambda: operator.py_kernels.pop(key) if stock is None else operator.py_kernels.update({key: stock})


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def redispatch(name: str, keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
    return getattr(torch.ops.aten, name).default.redispatch(keys, *arguments)
