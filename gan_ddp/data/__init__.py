"""From what `data.source` names to batches on the device: sources, decoding, the cache and the order of images."""

from gan_ddp.data.batches import Batches
from gan_ddp.data.cache.entries import cache_root
from gan_ddp.data.loading import load_dataset, open_data, read_image
from gan_ddp.data.pairs import open_crops, open_pairs, open_unpaired
from gan_ddp.data.pixels import to_float, to_net_input, to_uint8
from gan_ddp.data.training_set import Samples, TrainingSet

__all__ = [
    "Batches",
    "Samples",
    "TrainingSet",
    "cache_root",
    "load_dataset",
    "open_crops",
    "open_data",
    "open_pairs",
    "open_unpaired",
    "read_image",
    "to_float",
    "to_net_input",
    "to_uint8",
]
