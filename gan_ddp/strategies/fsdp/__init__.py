"""Weights, gradients and optimizer state, sharded over the ranks."""
