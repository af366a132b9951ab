"""Exact and fast pairwise distances, kernels, MMD and sampling for PyTorch."""

from pairkit import _compat  # noqa: F401
from pairkit._backends import backend
from pairkit.clouds._chamfer import chamfer_distance
from pairkit.clouds._sinkhorn import sinkhorn_divergence
from pairkit.condensed import condense, squareform
from pairkit.config import VERSION, show_config
from pairkit.distances import cdist, pdist
from pairkit.farthest import farthest_points
from pairkit.iterative import kernel_solve
from pairkit.kernels import RBF, Energy, Kernel, Laplacian, Matern, Periodic, Polynomial, RationalQuadratic
from pairkit.learnable import Learnable
from pairkit.neighbors import Index, Neighbors, RadiusNeighbors, knn, radius
from pairkit.packed._likelihood import gp_log_likelihood
from pairkit.packed._matrices import PackedCholesky, PackedSymmetric
from pairkit.posterior import GPPosterior, gp_posterior
from pairkit.ragged import Ragged
from pairkit.reductions import kernel_logsumexp, kernel_matmul
from pairkit.rowwise import cosine_similarity, pairwise_distance
from pairkit.sampling import AliasTable, DistributedWeightedSampler, WeightedRandomSampler, choice, multinomial
from pairkit.statistics._hsic import hsic
from pairkit.statistics._hsic_test import hsic_test
from pairkit.statistics._median import median_distance
from pairkit.statistics._mmd import grouped_mmd2, mmd2
from pairkit.statistics._permutation import mmd_test
from pairkit.statistics._verdict import MMDTestResult
from pairkit.switch import accelerate

__version__ = VERSION
__all__ = [
    "RBF",
    "AliasTable",
    "DistributedWeightedSampler",
    "Energy",
    "GPPosterior",
    "Index",
    "Kernel",
    "Laplacian",
    "Learnable",
    "MMDTestResult",
    "Matern",
    "Neighbors",
    "PackedCholesky",
    "PackedSymmetric",
    "Periodic",
    "Polynomial",
    "RadiusNeighbors",
    "Ragged",
    "RationalQuadratic",
    "WeightedRandomSampler",
    "accelerate",
    "backend",
    "cdist",
    "chamfer_distance",
    "choice",
    "condense",
    "cosine_similarity",
    "farthest_points",
    "gp_log_likelihood",
    "gp_posterior",
    "grouped_mmd2",
    "hsic",
    "hsic_test",
    "kernel_logsumexp",
    "kernel_matmul",
    "kernel_solve",
    "knn",
    "median_distance",
    "mmd2",
    "mmd_test",
    "multinomial",
    "pairwise_distance",
    "pdist",
    "radius",
    "show_config",
    "sinkhorn_divergence",
    "squareform",
]
