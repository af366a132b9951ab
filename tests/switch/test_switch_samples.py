"""PyTorch's own sample and error inputs under accelerate(), for the four functions and the losses built on them.

They run in a process of their own, because importing them changes torch's global settings.
"""

import subprocess
import sys
from unittest import mock

import torch

import pairkit as pk
from pairkit import _native

NAMES = [
    "cdist",
    "nn.functional.pdist",
    "nn.functional.pairwise_distance",
    "nn.functional.cosine_similarity",
    "nn.functional.triplet_margin_loss",
    "nn.functional.triplet_margin_with_distance_loss",
]


def test_samples():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = {name: (int(served), int(errors)) for name, served, errors in map(str.split, done.stdout.splitlines())}
    assert sorted(counts) == sorted(NAMES)
    assert all(served for served, _ in counts.values()) and any(errors for _, errors in counts.values())


def evaluate(op, sample):
    result = op(sample.input, *sample.args, **sample.kwargs)
    tensors = [argument for argument in (sample.input, *sample.args) if isinstance(argument, torch.Tensor)]
    # torch's pdist crashes in the backward of an empty input.
    if not all(tensor.requires_grad and tensor.numel() for tensor in tensors):
        return result
    return result, torch.autograd.grad(result.sin().sum(), tensors)


def failure(op, sample):
    try:
        evaluate(op, sample)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return repr(error)
    raise AssertionError(f"{op.name} took {sample.summary()}")


def check(op):
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=True))
    samples += [sample.noncontiguous() for sample in samples]
    for dtype in op.supported_dtypes("cpu") & {torch.int64, torch.complex128}:
        samples += op.sample_inputs("cpu", dtype)
    errors = [error.sample_input for error in op.error_inputs("cpu")] if op.error_inputs_func else []
    results, failures = [evaluate(op, sample) for sample in samples], [failure(op, sample) for sample in errors]
    with pk.accelerate(), mock.patch.object(_native, "module", wraps=_native.module) as spy:
        for sample, expected in zip(samples, results, strict=True):
            try:
                torch.testing.assert_close(evaluate(op, sample), expected)
            except Exception as error:
                error.add_note(f"{op.name}: {sample.summary()}")
                raise
        assert [failure(op, sample) for sample in errors] == failures
    print(op.name, len(spy.method_calls), len(errors))


if __name__ == "__main__":
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.name in NAMES:
            check(op)
