"""Differentiable augmentation of all that D sees."""
