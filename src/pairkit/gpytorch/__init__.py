"""Exact and fast GPyTorch and BoTorch models. It needs pairkit's `gpytorch` extra."""

from pairkit.gpytorch._accelerate import accelerate
from pairkit.gpytorch._likelihood import ExactMarginalLogLikelihood
from pairkit.gpytorch._matrix_free import MatrixFreeKernel

__all__ = ["ExactMarginalLogLikelihood", "MatrixFreeKernel", "accelerate"]
