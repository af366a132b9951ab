"""The matmul precision is process-wide, and calls on several threads overlap."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from pairkit._dispatch.precision import full_precision


@pytest.mark.parametrize("first_to_leave", [0, 1])
@pytest.mark.parametrize("error", [None, KeyError()])
def test_the_last_caller_to_leave_restores(request, first_to_leave, error):
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    guards, seen = [full_precision(torch.zeros(1)) for _ in range(2)], []
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        callers = list(zip((one, other), guards, strict=True))
        for thread, guard in callers:
            thread.submit(guard.__enter__).result()
            seen.append(matmul.fp32_precision)
        for thread, guard in callers[first_to_leave], callers[1 - first_to_leave]:
            thread.submit(guard.__exit__, error and type(error), error, None).result()
            seen.append(matmul.fp32_precision)
    assert seen == ["ieee", "ieee", "ieee", "bf16"]
