"""What a posterior and an iterative solve are made of."""
