"""Symmetric matrices in half the memory, their Cholesky factors, and the Gaussian-process likelihood."""
