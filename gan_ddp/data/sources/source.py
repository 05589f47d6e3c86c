"""What every kind of source offers: numbered raw images, and their labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mode
from typing import TypeVar

import numpy as np

from gan_ddp.data.cells.columns import NO_ROW, Cells, Column, read_condition
from gan_ddp.data.cells.values import column_key
from gan_ddp.data.images.decoding import RawImage
from gan_ddp.data.images.deep_files import as_deep, open_deep
from gan_ddp.data.images.samples import DeepImage
from gan_ddp.data.images.scale import Ranges, Scale
from gan_ddp.data.limits import UnusableFile, memory_for
from gan_ddp.errors import UserError

NO_LABEL = -1
EXAMPLES = 16
T = TypeVar("T")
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
    condition: Sequence[Column] = ()  # In place of the classes.
    vectors = np.empty((0, 0), np.float32)  # Its values, with a row for each item.
    channels = 3  # What `data.channels=null` means for this source's plain pictures.
    axes: str | None = None  # Of a sample, if they are saved as arrays.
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

    @property
    def clips(self) -> bool:
        return self.scale is not None and self.scale.clips

    def in_levels(self, raw: RawImage) -> RawImage:
        return raw if self.scale is None else self.scale(raw)

    def rescaled(self, ranges: Ranges, bands: int) -> "Source":
        """With the scale that an earlier scan found."""
        self.scale = self.scale and Scale(ranges, bands=bands)
        return self

    def examples(self, decode: Callable[[RawImage], T]) -> Iterator[T]:
        """Evenly spread items, enough to judge the rest by."""
        step = max(len(self) // EXAMPLES, 1)
        for row in self.stream_order or range(len(self)):
            if row % step == 0:
                with suppress(UnusableFile, UserError), memory_for(self.name(row)):  # The scan tells of them.
                    yield decode(self.read(row))

    def find_channels(self) -> tuple[int, int]:
        """The bands that most images have, or 0 for pictures, and what `data.channels=null` then means."""

        def count(raw: RawImage) -> tuple[int, int]:
            if not isinstance(image := open_deep(raw), DeepImage):
                return 0, self.channels
            return image.channels * image.has_bands, image.channels

        found = list(self.examples(count)) or [(0, self.channels)]
        bands = mode(bands for bands, _ in found)
        return bands, bands or (1 if all(channels == 1 for _, channels in found) else 3)

    def first_size(self) -> tuple[int, ...] | None:
        """The height and width of the first image."""
        with suppress(UnusableFile):
            return as_deep(open_deep(self.read(0))).samples.shape[-3:-1] if len(self) else None
        return None

    def without_labels(self) -> "Source":
        self.labels, self.label_notes, self.statements = Labels(), (), ()
        return self

    def with_condition(self, names: Sequence[str]) -> "Source":
        """The classes, such as those of subfolders, serve as a column `label` if there is no such column."""
        classes, self.label_notes = self.labels, ()
        columns = {column_key(name): read for name, read in self.columns(names).items()}
        if classes.class_names:
            cells = [NO_ROW if at == NO_LABEL else [classes.class_names[at]] for at in classes.indices]
            columns.setdefault("label", lambda: Cells(cells, self.name))
        self.condition, self.vectors = read_condition(names, columns)
        self.labels, self.label_notes = Labels(), list(dict.fromkeys(self.label_notes))
        return self

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        """What it has beside its items, by name. Only those that are `wanted` will be read."""
        return {}

    def has_label(self, index: int) -> bool:
        """Or needs none."""
        if self.condition:
            return not np.isnan(self.vectors[index]).any()
        return not self.labels.class_names or self.labels.indices[index] != NO_LABEL

    def name(self, index: int) -> str:
        return f"image {index}"

    def require_random_access(self) -> None:  # noqa: B027
        """Refuse `data.cache=false` if reading one image means reading all that come before it."""
