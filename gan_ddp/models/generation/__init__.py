"""Nets from noise to images."""
