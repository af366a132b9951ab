"""From what users pass to checked tensors and numbers."""
