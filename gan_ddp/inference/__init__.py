"""Putting a trained generator to use."""
