"""What one pass over a source found: a record for each of its items, and what holds for all of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gan_ddp.data.images.scale import Ranges

RECORD = np.dtype(
    [
        ("start", "i8"),  # In the file of values.
        ("shape", "i4", 4),  # There. Axes that it lacks are 0.
        ("size", "i4", 2),  # Before resizing.
        ("digest", "u1", 8),  # Of its file.
        ("content", "u4"),  # A shorter digest, that its copies share.
        ("label", "i4"),
        *((name, "?") for name in ("is_grey", "is_cut_out", "is_blank", "is_deep")),  # The last: not stored in bytes.
    ]
)


@dataclass(frozen=True)
class Index:
    records: np.ndarray  # By the source's own numbers, the unusable items included.
    faults: dict[int, str]  # "name: reason", for each of those.
    fingerprint: str
    class_names: list[str]
    value_ranges: Ranges
    other_splits: list[str]
    notes: list[str]
    statements: list[str]
    clips: bool = True
    axes: str | None = None

    @cached_property
    def usable(self) -> np.ndarray:
        return np.delete(np.arange(len(self.records)), list(self.faults))

    def shape(self, row: int) -> tuple[int, ...]:
        return tuple(filter(None, self.records["shape"][row].tolist()))
