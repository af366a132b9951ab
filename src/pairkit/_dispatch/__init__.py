"""PyTorch's modes, and the one router through them. Nothing here knows what is being computed."""
