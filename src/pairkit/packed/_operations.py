"""The differentiable operations on packed data, as tasks for the router.

A factor holds the values of L, but stands for the matrix A in autograd: `cholesky` passes gradients through
unchanged, and whatever reads a factor differentiates with respect to A. That gives the closed forms, and
backward never needs the matrix that was overwritten. So a factor's data must never reach the user.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pairkit._dispatch import router
from pairkit._dispatch.operators import define_task
from pairkit._dispatch.precision import full_precision
from pairkit._dispatch.router import Outputs
from pairkit.condensed import condense
from pairkit.packed import _formulas, _layout, _routines


class PackedOperation(NamedTuple):
    """Each function takes the order n, then tensors whose batch dimensions are equal."""

    # The work, on plain tensors.
    routine: Callable[..., Tensor]
    # The same as dense tensor code.
    formula: Callable[..., Tensor]
    # The result's shape.
    shape: Callable[..., tuple[int, ...]]
    # Takes which gradients are needed, the upstream gradient, and the inputs if they were kept.
    backward: Callable[..., tuple[Tensor | None, ...]]
    # The result is never kept, so that users may edit it, or factorise it, in place.
    keeps_inputs: bool = False


def _folded(n: int, gradient: Tensor) -> Tensor:
    """From a dense matrix's gradient to its packed data's: an entry off the diagonal appears twice."""
    return _layout.scale_diagonal(run("pack", n, gradient + gradient.mT), n, 0.5)


def outer_gradient(n: int, left: Tensor, right: Tensor) -> Tensor:
    """The gradient of Σ leftᵀ A right in A's packed data."""
    both = run("outer", n, torch.cat([left, right], -1), torch.cat([right, left], -1))
    return _layout.scale_diagonal(both, n, 0.5)


def logdet_gradient(n: int, factor: Tensor, upstream: Tensor) -> Tensor:
    return _layout.scale_diagonal(run("inverse", n, factor) * (2 * upstream.unsqueeze(-1)), n, 0.5)


def _to_dense_backward(n: int, needed: Any, upstream: Tensor) -> tuple[Tensor]:
    return (_layout.scale_diagonal(run("pack", n, upstream) + run("pack", n, upstream.mT), n, 0.5),)


def _product_backward(n: int, needed: Any, upstream: Tensor, data: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    needs_data, needs_b = needed
    return (
        outer_gradient(n, upstream, b) if needs_data else None,
        run("product", n, data, upstream) if needs_b else None,
    )


def _solve_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    needs_factor, _ = needed
    of_b = run("solve", n, factor, upstream)
    return outer_gradient(n, -of_b, run("solve", n, factor, b)) if needs_factor else None, of_b


def _solve_lower_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor, b: Tensor) -> tuple[Any, Tensor]:
    of_b = run("solve_upper", n, factor, upstream)
    if not needed[0]:
        return None, of_b
    return _lower_backward(n, needed, -of_b @ run("solve_lower", n, factor, b).mT, factor)[0], of_b


def _solve_upper_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor, b: Tensor) -> tuple[Any, Tensor]:
    of_b = run("solve_lower", n, factor, upstream)
    if not needed[0]:
        return None, of_b
    return _lower_backward(n, needed, -run("solve_upper", n, factor, b) @ of_b.mT, factor)[0], of_b


def _quadratic_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor, b: Tensor) -> tuple[Any, Tensor]:
    # A column whose incoming gradient is 0 adds 0, whatever it holds.
    solved = run("solve", n, factor, torch.where((upstream == 0) & ~b.isfinite(), 0, b))
    pulled = solved * upstream
    return outer_gradient(n, -pulled, solved) if needed[0] else None, 2 * pulled


def _inverse_backward(n: int, needed: Any, upstream: Tensor, factor: Tensor) -> tuple[Tensor]:
    inner = _layout.scale_diagonal(-upstream, n, 2)
    return (_layout.scale_diagonal(run("sandwich", n, run("inverse", n, factor), inner), n, 0.5),)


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
    return (*matrix.shape[:-2], _layout.length(n))


# Exported programs store these names.
OPERATIONS: dict[str, PackedOperation] = {
    "pack": PackedOperation(
        _routines.pack,
        lambda n, square: _layout.packed(square, n),
        _packed,
        lambda n, _, upstream: (run("unpack", n, upstream),),
    ),
    "unpack": PackedOperation(
        lambda n, data: _routines.unpack(n, data, symmetric=False),
        lambda n, data: _layout.unpacked(data, n),
        _square,
        lambda n, _, upstream: (run("pack", n, upstream),),
    ),
    "to_dense": PackedOperation(
        lambda n, data: _routines.unpack(n, data, symmetric=True),
        _formulas.symmetric,
        _square,
        _to_dense_backward,
    ),
    "from_condensed": PackedOperation(
        _routines.from_condensed,
        _formulas.from_condensed,
        lambda n, condensed, diagonal: (*condensed.shape[:-1], _layout.length(n)),
        lambda n, _, upstream: (run("to_condensed", n, upstream), _layout.diagonal(upstream, n)),
    ),
    "to_condensed": PackedOperation(
        _routines.to_condensed,
        lambda n, data: condense(_layout.unpacked(data, n).mT),
        lambda n, data: (*data.shape[:-1], _layout.length(n) - n),
        lambda n, _, upstream: (run("from_condensed", n, upstream, _zero_diagonal(n, upstream)),),
    ),
    "product": PackedOperation(
        _routines.product, lambda n, data, b: _formulas.symmetric(n, data) @ b, _like_last, _product_backward, True
    ),
    "outer": PackedOperation(
        lambda n, left, right: _routines.add_outer(n, left.new_zeros(_packed(n, left)), left, right),
        lambda n, left, right: _layout.packed(left @ right.mT, n),
        _packed,
        _outer_backward,
        True,
    ),
    "sandwich": PackedOperation(_routines.sandwich, _formulas.sandwich, _like_last, _sandwich_backward, True),
    "cholesky": PackedOperation(
        lambda n, data: _routines.factorise(n, _routines.copied(data)),
        _formulas.cholesky,
        _like_last,
        lambda n, _, upstream: (upstream,),
    ),
    "solve": PackedOperation(_routines.solve, _formulas.solve, _like_last, _solve_backward, True),
    "solve_lower": PackedOperation(
        _routines.solve_lower, _formulas.solve_lower, _like_last, _solve_lower_backward, True
    ),
    "solve_upper": PackedOperation(
        _routines.solve_upper, _formulas.solve_upper, _like_last, _solve_upper_backward, True
    ),
    "quadratic": PackedOperation(
        _routines.quadratic,
        _formulas.quadratic,
        lambda n, factor, b: (*b.shape[:-2], 1, b.shape[-1]),
        _quadratic_backward,
        True,
    ),
    "logdet": PackedOperation(
        _routines.logdet,
        _formulas.logdet,
        lambda n, factor: tuple(factor.shape[:-1]),
        lambda n, _, upstream, factor: (logdet_gradient(n, factor, upstream),),
        True,
    ),
    "inverse": PackedOperation(
        lambda n, factor: _routines.invert(n, _routines.copied(factor)),
        _formulas.inverse,
        _like_last,
        _inverse_backward,
        True,
    ),
    "lower": PackedOperation(
        lambda n, factor: _routines.unpack(n, factor, symmetric=False), _formulas.lower, _square, _lower_backward, True
    ),
}


def run(name: str, n: int, *tensors: Tensor) -> Tensor:
    return router.run(_Task(name, n, tensors))[0]


def factorised(n: int, data: Tensor, in_place: bool) -> Tensor:
    if not in_place:
        return run("cholesky", n, data)
    # The tensor keeps its place in autograd, where a factor stands for its matrix.
    with full_precision(data):
        _routines.factorise(n, data.detach())
    return data


class _Task(router.Task):
    def __init__(self, name: str, n: int, tensors: Sequence[Tensor]) -> None:
        self.name, self.n, self.tensors = name, n, tensors

    def holding(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(self.name, self.n, tensors)

    def execute(self) -> Outputs:
        with full_precision(self.tensors[0]):
            return (OPERATIONS[self.name].routine(self.n, *self.tensors),)

    def allocate(self) -> Outputs:
        return (self.tensors[0].new_empty(OPERATIONS[self.name].shape(self.n, *self.tensors)),)

    def formula(self) -> Outputs:
        with full_precision(self.tensors[0]):
            return (OPERATIONS[self.name].formula(self.n, *self.tensors),)

    def call_operator(self) -> Outputs:
        return (torch.ops.pairkit.packed(self.name, self.n, list(self.tensors)),)

    def mapped(self, size: int, dims: Sequence[int | None], run: Callable[[Self], Outputs]) -> Outputs:
        inputs = zip(self.tensors, dims, strict=True)
        return run(self.holding([t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in inputs]))

    def backward(self, outputs: Outputs | None) -> tuple[router.Backward, Sequence[Tensor]]:
        operation, n = OPERATIONS[self.name], self.n

        def backward(saved: Sequence[Tensor], needed: Sequence[bool], cotangents: Sequence[Tensor]) -> Any:
            (upstream,) = cotangents
            with full_precision(upstream):
                return operation.backward(n, needed, upstream, *saved)

        return backward, self.tensors if operation.keeps_inputs else ()


define_task("packed(str name, SymInt n, Tensor[] tensors) -> Tensor", _Task)
