"""From a kernel to the passes over the pairs that compute it."""
