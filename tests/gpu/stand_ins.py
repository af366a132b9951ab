"""Lets the shared tests, whose tensors are on the CPU, run on the Triton back end."""

import torch

from pairkit import _backends

TRITON_RUNS = _backends.HAS_TRITON and (_backends.INTERPRETED or torch.cuda.is_available())


class OnDevice:
    """A back end that mirrors each tensor on a device, strides and all, and has the kernels work there."""

    def __init__(self, device, kernels):
        self.device, self.kernels = device, kernels

    def mirror(self, tensor):
        if tensor is None:
            return None
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(self.device, copy=True)
        elements = torch.empty(0, dtype=tensor.dtype, device=self.device).set_(storage.untyped_storage())
        return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def mirrored(self, operation):
        return operation.holding({name: self.mirror(tensor) for name, tensor in operation.tensors().items()})

    def supports(self, operation):
        return self.kernels.supports(operation)

    def reads_result(self, operation):
        return self.kernels.reads_result(operation)

    def forward(self, operation, result):
        there = self.mirror(result)
        self.kernels.forward(self.mirrored(operation), there)
        result.copy_(there)

    def backward(self, operation, result, upstream, gradients):
        there = {name: self.mirror(gradient) for name, gradient in gradients.items()}
        self.kernels.backward(self.mirrored(operation), self.mirror(result), self.mirror(upstream), there)
        for name, gradient in gradients.items():
            gradient.copy_(there[name])


def serve_cpu_tensors(monkeypatch):
    if _backends.INTERPRETED:
        from gpu import strict_interpreter

        strict_interpreter.install(monkeypatch)
    else:
        monkeypatch.setitem(_backends._BACKENDS, "triton", OnDevice("cuda", _backends.load("triton")))
        monkeypatch.setattr(_backends, "INTERPRETED", True)
