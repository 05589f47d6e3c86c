"""From `data.source` to batches on the device: sources, then an index and one store, then views, and their fields."""

from gan_ddp.data.batches import Batches
from gan_ddp.data.loading import load_dataset, open_crops, open_data, open_pairs, open_unpaired
from gan_ddp.data.pixels import to_float, to_uint8
from gan_ddp.data.store.cache import cache_root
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
    "to_float",
    "to_uint8",
]
