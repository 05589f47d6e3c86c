"""What every kind of source offers: numbered raw images, and their labels."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gan_ddp.data.images.decoding import RawImage
from gan_ddp.data.images.scale import Ranges, Scale

NO_LABEL = -1
_MOST_NUMBERED_CLASSES = 1000


@dataclass(frozen=True)
class Labels:
    """An index into `class_names` for each image, or `NO_LABEL`. `Labels()` stands for unlabelled data."""

    class_names: list[str] = field(default_factory=list)
    indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def from_values(cls, values: Sequence[int | str | None], class_names: Sequence[str] = ()) -> "Labels":
        """Small whole numbers are class indices already. Any other values are names, and are numbered in order."""
        distinct = {value for value in values if value is not None}
        numbers = sorted(value for value in distinct if isinstance(value, int))
        if not distinct:
            return cls()
        if len(numbers) < len(distinct):
            names = sorted({str(value) for value in distinct})
        elif numbers[0] < 0 or numbers[-1] >= max(_MOST_NUMBERED_CLASSES, len(class_names), 2 * len(numbers)):
            names = [str(number) for number in numbers]
        else:
            names = [str(number) for number in range(max(numbers[-1] + 1, len(class_names)))]
            if len(class_names) == len(names):
                return cls(list(class_names), np.array([NO_LABEL if v is None else v for v in values], np.int64))
        index_of = {name: index for index, name in enumerate(names)}
        return cls(names, np.array([NO_LABEL if v is None else index_of[str(v)] for v in values], np.int64))


class Source(ABC):
    labels = Labels()
    channels = 3  # What `data.channels=null` means for this source.
    notes: Sequence[str] = ()  # Warnings to repeat whenever the data is opened.
    label_notes: Sequence[str] = ()  # Likewise, for a task that reads the labels.
    statements: Sequence[str] = ()  # About the labels too, but for choices that are probably right.
    other_splits: Collection[str] = ()  # Those that `data.args.split` could choose.
    scale: Scale | None = None  # What `read` gives goes through it. None: it is left to the decoder.
    stream_order: Sequence[int] | None = None  # Set where one reader must go through in this order to be fast.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> RawImage:
        """Safe to call from several threads. Raises `UnusableFile` for a fault of this image alone."""

    @property
    def value_ranges(self) -> Ranges:
        return {} if self.scale is None else self.scale.ranges

    def in_bytes(self, raw: RawImage) -> RawImage:
        return raw if self.scale is None else self.scale(raw)

    def rescaled(self, ranges: Ranges) -> "Source":
        """With the scale that an earlier scan found."""
        self.scale = self.scale and Scale(ranges)
        return self

    def without_labels(self) -> "Source":
        self.labels, self.label_notes, self.statements = Labels(), (), ()
        return self

    def name(self, index: int) -> str:
        return f"image {index}"

    def require_random_access(self) -> None:  # noqa: B027
        """Refuse `data.cache=false` if reading one image means reading all that come before it."""
