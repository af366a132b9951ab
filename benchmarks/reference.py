"""What the groups share: float64 references on a sample of rows, and forward-plus-backward calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.workloads import Call

EPS = torch.finfo(torch.float32).eps


def some_rows(tensor: Tensor, count: int = 16) -> Tensor:
    return tensor[..., :: max(tensor.shape[-2] // count, 1), :]


def direct(x: Tensor, y: Tensor, p: float = 2) -> Tensor:
    """Distances from float64 differences."""
    return torch.linalg.vector_norm(x.double().unsqueeze(-2) - y.double().unsqueeze(-3), p, dim=-1)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return (
        ((actual.detach().double() - expected.detach()).abs() / expected.detach().abs().clamp(min=1e-300)).max().item()
    )


def scaled_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error, over the largest value."""
    return ((actual.detach().double() - expected.detach()).abs().max() / expected.detach().abs().max()).item()


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor], upstream: Tensor | None = None) -> Call:
    """The call returns the gradients."""
    return lambda: torch.autograd.grad(forward(), inputs, upstream)
