"""Exact and fast pairwise distances, kernels, MMD and sampling for PyTorch."""

from pairkit._backends import backend

__all__ = ["backend"]
