"""Kernels as expressions, and the way from those to the passes over the pairs that compute them."""
