"""Gives a value the gradients that were found with it, and refuses the higher derivatives that those cannot give."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def displacements(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Zeros that move as the inputs do. Differentiating any derivative that passes through them raises."""
    return _Displacements.apply(*inputs)


class _Displacements(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple([torch.zeros_like(tensor) for tensor in inputs])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor) -> tuple[Tensor, ...]:
        # Each depends on all the inputs, or autograd would take a mixed derivative for 0 without asking.
        inputs = ctx.saved_tensors
        return tuple([_Last.apply(derivative, *inputs) for derivative in derivatives])

    jvp = backward


class _Last(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Tensor, *inputs: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor) -> NoReturn:
        raise RuntimeError(
            "sinkhorn_divergence cannot be differentiated twice: its gradients come from the converged potentials, "
            "which have no derivative of their own. Detach the first derivative, or use mmd2 or chamfer_distance"
        )

    jvp = backward
