"""Exact and fast pairwise distances, kernels, MMD and sampling for PyTorch."""

from pairkit._backends import backend
from pairkit.condensed import condense, squareform
from pairkit.config import VERSION, show_config
from pairkit.distances import cdist, pdist
from pairkit.rowwise import cosine_similarity, pairwise_distance

__version__ = VERSION
__all__ = [
    "backend",
    "cdist",
    "condense",
    "cosine_similarity",
    "pairwise_distance",
    "pdist",
    "show_config",
    "squareform",
]
