"""Strategies in which one process holds the optimizers."""
