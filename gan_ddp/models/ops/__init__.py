"""Layers and operators that several nets share."""
