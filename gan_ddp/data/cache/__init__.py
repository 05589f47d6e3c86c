"""Decoded images on disk."""

from gan_ddp.data.cache.entries import cache_root, open_cached, whole_or_absent

__all__ = ["cache_root", "open_cached", "whole_or_absent"]
