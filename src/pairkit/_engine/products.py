"""Matrix products by the engine, which gives equal rows equal bits."""

from torch import Tensor

from pairkit._engine.request import run
from pairkit._pairs.measures import Dot
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE


def dot_products(first: Tensor, second: Tensor) -> Tensor:
    """first @ second.mT"""
    return run(Operation(Points(first), Points(second), ALL, Dot(), None, DENSE, first.dtype))
