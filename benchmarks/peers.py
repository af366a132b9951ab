"""What a skilled user builds a peer from: compiled formulas, and matrix products in blocks."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Elements of a block, which should stay in the cache.
BLOCK = 2**18


@functools.cache
def _compile(function: Callable) -> Callable:
    # Rows share a formula, and each shape gets its own code.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled(function: Callable) -> Callable:
    """Loads the compiler at the first call."""
    return lambda *arguments: _compile(function)(*arguments)


def by_column(points: Tensor) -> Tensor:
    """The same points, stored so that compiled code fills its vectors with pairs, not with features."""
    return points.mT.contiguous().mT


def squared_direct(x: Tensor, y: Tensor) -> Tensor:
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


def squared_unrolled(x: Tensor, y: Tensor) -> Tensor:
    return sum((x[..., :, None, k] - y[..., None, :, k]).square() for k in range(x.shape[-1]))


def squared_matmul(x: Tensor, y: Tensor) -> Tensor:
    return (x.square().sum(-1).unsqueeze(-1) + y.square().sum(-1).unsqueeze(-2) - 2 * (x @ y.mT)).clamp(min=0)


FORMS = {"direct": squared_direct, "unrolled": squared_unrolled, "matmul": squared_matmul}


def compiled_forms(formula: Callable, forms: str, points: Callable, *rest) -> dict[str, Callable[[], Tensor]]:
    """Calls of `formula(squared, *points(), *rest)`, with each of the named forms of the squared distance."""

    def call(form: str) -> Tensor:
        x, y = map(by_column, points()) if form == "unrolled" else points()
        return _compile(formula)(FORMS[form], x, y, *rest)

    return {f"compiled, {form}": functools.partial(call, form) for form in forms.split()}


def augmented(x: Tensor, y: Tensor, scale: float = 1) -> tuple[Tensor, Tensor]:
    """Two more features make `left @ right.mT` the squared distances times `scale`, with no pass to add the norms."""
    xx, yy = (points.square().sum(-1, keepdim=True) for points in (x, y))
    left = torch.cat([-2 * scale * x, scale * xx, torch.full_like(xx, scale)], -1)
    return left, torch.cat([y, torch.ones_like(yy), yy], -1)


def squared_product(x: Tensor, y: Tensor) -> Tensor:
    """A fresh matrix of squared distances. Some may be a little below 0."""
    left, right = augmented(x, y)
    return left @ right.mT


def blocks(n: int, m: int, elements: int | None = None) -> Iterator[slice]:
    """The rows of an n × m matrix, in blocks."""
    step = max((elements or BLOCK) // m, 1)
    return (slice(start, min(start + step, n)) for start in range(0, n, step))
