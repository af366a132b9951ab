"""PyTorch's own sample inputs for its four functions of the same names.

They run in a process of their own, because importing them changes torch's global settings.
"""

import subprocess
import sys

import torch

import pairkit as pk

FUNCTIONS = {
    "cdist": pk.cdist,
    "nn.functional.pdist": pk.pdist,
    "nn.functional.pairwise_distance": pk.pairwise_distance,
    "nn.functional.cosine_similarity": pk.cosine_similarity,
}


def test_samples():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(FUNCTIONS)


def compare(ours, theirs, sample):
    arguments = [sample.input, *sample.args]
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    actual, expected = ours(*arguments, **sample.kwargs), theirs(*arguments, **sample.kwargs)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(actual, tensors, upstream)
    # torch's pdist crashes in the backward of an empty input.
    if all(tensor.numel() for tensor in tensors):
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, tensors, upstream))


if __name__ == "__main__":
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.name in FUNCTIONS:
            samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
            # A negative p gives no distance, and is refused.
            samples = [sample for sample in samples if sample.kwargs.get("p", 2) >= 0]
            assert samples
            for sample in samples:
                try:
                    compare(FUNCTIONS[op.name], op.op, sample)
                except Exception as error:
                    error.add_note(f"{op.name}: {sample.summary()}")
                    raise
            print(op.name, len(samples))
