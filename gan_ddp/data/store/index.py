"""What one pass over a source found: a record for each of its items, and what holds for all of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gan_ddp.data.images.scale import Ranges

# An item's place in the file of values, its shape there and its size before resizing. Axes that it lacks are 0.
RECORD = np.dtype(
    [("start", "i8"), ("shape", "i4", 4), ("size", "i4", 2), ("is_grey", "?"), ("digest", "u1", 8), ("label", "i4")]
)


@dataclass(frozen=True)
class Index:
    records: np.ndarray  # By the source's own numbers, the unusable items included.
    faults: dict[int, str]  # "name: reason", for each of those.
    fingerprint: str
    class_names: list[str]
    source_channels: int
    value_ranges: Ranges
    other_splits: list[str]
    notes: list[str]
    statements: list[str]

    @cached_property
    def usable(self) -> np.ndarray:
        return np.delete(np.arange(len(self.records)), list(self.faults))

    def shape(self, row: int) -> tuple[int, ...]:
        return tuple(filter(None, self.records["shape"][row].tolist()))
