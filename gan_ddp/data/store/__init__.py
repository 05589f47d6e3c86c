"""Decoded items on disk: the cache, and what `gan-ddp prepare --out` writes."""
