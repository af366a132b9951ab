"""The matmul precision is process-wide, and calls on several threads overlap."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from pairkit._dispatch.precision import full_precision


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("first_to_leave", [0, 1])
@pytest.mark.parametrize("error", [None, KeyError()])
@pytest.mark.parametrize(("library", "lowered"), [("mkldnn", "bf16"), ("cuda", "tf32")])
def test_the_last_caller_to_leave_restores(request, first_to_leave, error, library, lowered):
    matmul = getattr(torch.backends, library).matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = lowered
    like = torch.zeros(1).as_subclass(OnGpu if library == "cuda" else torch.Tensor)
    guards, seen = [full_precision(like) for _ in range(2)], []
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        callers = list(zip((one, other), guards, strict=True))
        for thread, guard in callers:
            thread.submit(guard.__enter__).result()
            seen.append(matmul.fp32_precision)
        for thread, guard in callers[first_to_leave], callers[1 - first_to_leave]:
            thread.submit(guard.__exit__, error and type(error), error, None).result()
            seen.append(matmul.fp32_precision)
    assert seen == ["ieee", "ieee", "ieee", lowered]
