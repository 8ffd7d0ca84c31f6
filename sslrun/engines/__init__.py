"""How parameters, gradients and optimizer state are spread over the ranks. No engine changes the result."""
