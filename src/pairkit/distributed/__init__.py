"""Neighbors, kernel products, MMD and sampling over rows that are sharded across `torch.distributed` ranks.

Every function is a collective: all ranks of the group call it, each with its own rows.
"""

from pairkit.distributed._choice import choice
from pairkit.distributed._knn import knn
from pairkit.distributed._matmul import kernel_matmul
from pairkit.distributed._mmd import mmd2

__all__ = ["choice", "kernel_matmul", "knn", "mmd2"]
