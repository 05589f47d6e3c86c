"""Data for tasks from images to images: pairs, two unpaired sets, and crops of large photos."""

from gan_ddp.data.pairs.opening import open_crops, open_pairs, open_unpaired

__all__ = ["open_crops", "open_pairs", "open_unpaired"]
