"""Readers: folders, archives, arrays, IDX, Parquet and torchvision's sets."""
