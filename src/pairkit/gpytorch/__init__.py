"""Exact and fast GPyTorch and BoTorch models. It needs the extra: ``pip install pairkit[gpytorch]``."""

from pairkit.gpytorch._accelerate import accelerate
from pairkit.gpytorch._likelihood import ExactMarginalLogLikelihood
from pairkit.gpytorch._matrix_free import MatrixFreeKernel

__all__ = ["ExactMarginalLogLikelihood", "MatrixFreeKernel", "accelerate"]
