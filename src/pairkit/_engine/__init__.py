"""What to compute, and how a call reaches a back end under each of PyTorch's modes."""
