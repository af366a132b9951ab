"""MMD and HSIC, and their permutation tests."""
