"""Nets from images to images."""
