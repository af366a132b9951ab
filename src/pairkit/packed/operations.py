"""The differentiable operations on packed data, and their route through PyTorch's modes.

A factor holds the values of L, but stands for the matrix A in autograd: `cholesky` passes gradients through
unchanged, and whatever reads a factor differentiates with respect to A. That gives the closed forms, and
backward never needs the matrix that was overwritten. So a factor's data must never reach the user.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._engine.precision import full_precision
from pairkit._engine.rules import register_rules
from pairkit.condensed import condense, squareform
from pairkit.packed import layout, routines


class Operation(NamedTuple):
    """Each function takes the order n, then tensors whose batch dimensions are equal."""

    # The work, on plain tensors.
    routine: Callable[..., Tensor]
    # The same as dense tensor code, for the modes that silently get custom rules wrong.
    formula: Callable[..., Tensor]
    # The result's shape.
    shape: Callable[..., tuple[int, ...]]
    # Takes which gradients are needed, the upstream gradient, and the inputs if they were kept.
    backward: Callable[..., tuple[Tensor | None, ...]]
    # The result is never kept, so that users may edit it, or factorise it, in place.
    keeps_inputs: bool = False


def _symmetric(n: int, data: Tensor) -> Tensor:
    return layout.mirrored(layout.unpacked(data, n))


def _folded(n: int, gradient: Tensor) -> Tensor:
    """From a dense matrix's gradient to its packed data's: an entry off the diagonal appears twice."""
    return layout.scale_diagonal(run("pack", n, gradient + gradient.mT), n, 0.5)


def _from_condensed_formula(n: int, condensed: Tensor, diagonal: Tensor) -> Tensor:
    # With n = 0, the diagonal's 0 × 0 wins over the 1 × 1 of squareform.
    return layout.packed(squareform(condensed) + diagonal.diag_embed(), n)


def _cholesky_formula(n: int, data: Tensor) -> Tensor:
    constant = data.detach()
    return layout.packed(torch.linalg.cholesky(_symmetric(n, constant)), n) + (data - constant)


def _lower_formula(n: int, factor: Tensor) -> Tensor:
    """chol(A + E) = L chol(I + L⁻¹ E L⁻ᵀ), where E is zero but carries every derivative."""
    constant = factor.detach()
    lower, change = layout.unpacked(constant, n), _symmetric(n, factor - constant)
    for _ in range(2):
        change = torch.linalg.solve_triangular(lower, change, upper=False).mT
    return lower @ torch.linalg.cholesky(change + torch.eye(n, dtype=factor.dtype, device=factor.device))


def _solve_formula(n: int, factor: Tensor, b: Tensor) -> Tensor:
    lower = _lower_formula(n, factor)
    return torch.linalg.solve_triangular(lower.mT, torch.linalg.solve_triangular(lower, b, upper=False), upper=True)


def _inverse_formula(n: int, factor: Tensor) -> Tensor:
    return layout.packed(_solve_formula(n, factor, torch.eye(n, dtype=factor.dtype, device=factor.device)), n)


def _sandwich_formula(n: int, outer: Tensor, inner: Tensor) -> Tensor:
    dense = _symmetric(n, outer)
    return layout.packed(dense @ _symmetric(n, inner) @ dense, n)


def outer_gradient(n: int, left: Tensor, right: Tensor) -> Tensor:
    """The gradient of Σ leftᵀ A right in A's packed data."""
    both = run("outer", n, torch.cat([left, right], -1), torch.cat([right, left], -1))
    return layout.scale_diagonal(both, n, 0.5)


def logdet_gradient(n: int, factor: Tensor, upstream: Tensor) -> Tensor:
    return layout.scale_diagonal(run("inverse", n, factor) * (2 * upstream.unsqueeze(-1)), n, 0.5)


def _product_backward(n: int, needed: Any, upstream: Tensor, data: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    return (
        outer_gradient(n, upstream, b) if needed[0] else None,
        run("product", n, data, upstream) if needed[1] else None,
    )


def _solve_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    of_b = run("solve", n, factor, upstream)
    return outer_gradient(n, -of_b, run("solve", n, factor, b)) if needed[0] else None, of_b


def _inverse_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor) -> tuple[Tensor]:
    inner = layout.scale_diagonal(-upstream, n, 2)
    return (layout.scale_diagonal(run("sandwich", n, run("inverse", n, factor), inner), n, 0.5),)


def _lower_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor) -> tuple[Tensor]:
    upper = run("lower", n, factor).mT
    gradient = upper @ upstream.tril()
    gradient = (gradient.tril() + gradient.tril(-1)) / 2
    for _ in range(2):
        gradient = torch.linalg.solve_triangular(upper, gradient, upper=True).mT
    return (_folded(n, gradient),)


def _outer_backward(n: int, needed: Any, upstream: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    lower = run("unpack", n, upstream)
    return lower @ right, lower.mT @ left


def _sandwich_backward(n: int, needed: Any, upstream: Tensor, outer: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    lower, outer, inner = run("unpack", n, upstream), run("to_dense", n, outer), run("to_dense", n, inner)
    return _folded(n, (lower + lower.mT) @ outer @ inner), _folded(n, outer @ lower @ outer)


def _zero_diagonal(n: int, condensed: Tensor) -> Tensor:
    return condensed.new_zeros(*condensed.shape[:-1], n)


def _like_last(n: int, *tensors: Tensor) -> tuple[int, ...]:
    return tuple(tensors[-1].shape)


def _square(n: int, data: Tensor) -> tuple[int, ...]:
    return (*data.shape[:-1], n, n)


def _packed(n: int, matrix: Tensor, *others: Tensor) -> tuple[int, ...]:
    return (*matrix.shape[:-2], layout.length(n))


OPERATIONS: dict[str, Operation] = {
    "pack": Operation(
        routines.pack,
        lambda n, square: layout.packed(square, n),
        _packed,
        lambda n, _, upstream: (run("unpack", n, upstream),),
    ),
    "unpack": Operation(
        lambda n, data: routines.unpack(n, data, symmetric=False),
        lambda n, data: layout.unpacked(data, n),
        _square,
        lambda n, _, upstream: (run("pack", n, upstream),),
    ),
    "to_dense": Operation(
        lambda n, data: routines.unpack(n, data, symmetric=True),
        _symmetric,
        _square,
        lambda n, _, upstream: (layout.scale_diagonal(run("pack", n, upstream) + run("pack", n, upstream.mT), n, 0.5),),
    ),
    "from_condensed": Operation(
        routines.from_condensed,
        _from_condensed_formula,
        lambda n, condensed, diagonal: (*condensed.shape[:-1], layout.length(n)),
        lambda n, _, upstream: (run("to_condensed", n, upstream), layout.diagonal(upstream, n)),
    ),
    "to_condensed": Operation(
        routines.to_condensed,
        lambda n, data: condense(layout.unpacked(data, n).mT),
        lambda n, data: (*data.shape[:-1], layout.length(n) - n),
        lambda n, _, upstream: (run("from_condensed", n, upstream, _zero_diagonal(n, upstream)),),
    ),
    "product": Operation(
        routines.product, lambda n, data, b: _symmetric(n, data) @ b, _like_last, _product_backward, True
    ),
    "outer": Operation(
        lambda n, left, right: routines.add_outer(n, left.new_zeros(_packed(n, left)), left, right),
        lambda n, left, right: layout.packed(left @ right.mT, n),
        _packed,
        _outer_backward,
        True,
    ),
    "sandwich": Operation(routines.sandwich, _sandwich_formula, _like_last, _sandwich_backward, True),
    "cholesky": Operation(
        lambda n, data: routines.factorise(n, routines.copied(data)),
        _cholesky_formula,
        _like_last,
        lambda n, _, upstream: (upstream,),
    ),
    "solve": Operation(routines.solve, _solve_formula, _like_last, _solve_backward, True),
    "logdet": Operation(
        routines.logdet,
        lambda n, factor: 2 * _lower_formula(n, factor).diagonal(0, -2, -1).log().sum(-1),
        lambda n, factor: tuple(factor.shape[:-1]),
        lambda n, _, upstream, factor: (logdet_gradient(n, factor, upstream),),
        True,
    ),
    "inverse": Operation(
        lambda n, factor: routines.invert(n, routines.copied(factor)),
        _inverse_formula,
        _like_last,
        _inverse_backward,
        True,
    ),
    "lower": Operation(
        lambda n, factor: routines.unpack(n, factor, symmetric=False), _lower_formula, _square, _lower_backward, True
    ),
}


def run(name: str, n: int, *tensors: Tensor) -> Tensor:
    if _modes.is_compiling():
        return torch.ops.pairkit.packed(name, n, list(tensors))
    if (
        _modes.in_forward_mode()
        or (_modes.in_transform() and not _modes.transforms_take_rules())
        or any(map(_modes.is_batched_cotangent, tensors))
    ):
        return _formula(name, n, tensors)
    if _modes.in_transform() or _modes.is_eager(*tensors):
        return _Differentiable.apply(name, n, *tensors)
    return torch.ops.pairkit.packed(name, n, list(tensors))


def _formula(name: str, n: int, tensors: Any) -> Tensor:
    with full_precision(tensors[0]):
        return OPERATIONS[name].formula(n, *tensors)


def _routine(name: str, n: int, tensors: Any) -> Tensor:
    with full_precision(tensors[0]):
        return OPERATIONS[name].routine(n, *[tensor.resolve_neg() for tensor in tensors])


def _mapped_first(size: int, dims: Any, tensors: Any) -> list[Tensor]:
    return [
        t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)
    ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(name: str, n: int, *tensors: Tensor) -> Tensor:
        if _modes.is_eager(*tensors):
            return _routine(name, n, tensors)
        with _modes.below_autograd():
            return torch.ops.pairkit.packed(name, n, list(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        name, ctx.n, *tensors = inputs
        ctx.operation = OPERATIONS[name]
        if ctx.operation.keeps_inputs:
            ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with full_precision(upstream):
            gradients = ctx.operation.backward(ctx.n, ctx.needs_input_grad[2:], upstream, *ctx.saved_tensors)
        return (None, None, *gradients)

    @staticmethod
    def vmap(info: Any, in_dims: Any, name: str, n: int, *tensors: Tensor) -> tuple[Tensor, int]:
        return run(name, n, *_mapped_first(info.batch_size, in_dims[2:], tensors)), 0


def _operator_autograd(name: str, n: int, tensors: list[Tensor]) -> Tensor:
    """Written out because `register_autograd` gives zeros in forward mode."""
    if _modes.in_forward_mode() or _modes.in_transform():
        return _formula(name, n, tensors)
    return _Differentiable.apply(name, n, *tensors)


def _operator_vmap(info: Any, in_dims: Any, name: str, n: int, tensors: list[Tensor]) -> tuple[Tensor, int]:
    return torch.ops.pairkit.packed(name, n, _mapped_first(info.batch_size, in_dims[2], tensors)), 0


def _operator_fake(name: str, n: int, tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(OPERATIONS[name].shape(n, *tensors))


_library = torch.library.Library("pairkit", "FRAGMENT")
_library.define("packed(str name, SymInt n, Tensor[] tensors) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("packed", _routine, "CompositeExplicitAutograd")
_library.impl("packed", _operator_autograd, "Autograd")
register_rules(_library, "packed", _operator_fake, _operator_vmap)
