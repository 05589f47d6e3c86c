"""The data as the trainer sees it: samples, each of which is tensors by name."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.utils.data import Dataset

from gan_ddp.config.schema import LONGEST_SIDE
from gan_ddp.data.fields import Field, Image, Label, Vector
from gan_ddp.data.history import KEY, key_of

MOST_KEYED_BY_CONTENT = 2000
Indices = Sequence[int] | np.ndarray | Tensor
Samples = dict[str, Tensor]  # By the name of the field, with a row for each sample.


def stack(items: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """A server's share of a batch has none."""
    return torch.stack(list(items)) if items else torch.empty(0, *shape, device="cpu")


class TrainingSet(Dataset[tuple[Tensor, Any]], ABC):
    """Its fields are the "target" that G learns to make, the "label", and where G is given one, the "input"."""

    fields: Mapping[str, Field]
    fingerprint: str  # Of content, order and format; not of paths or dates.
    held_out: "TrainingSet | None" = None  # Never trained on, for scores and previews.
    origin = ""  # Of `held_out`.
    division: Any = None  # The `holding_out.Division` that made it, if the task holds data out.
    notes: Sequence[str] = ()  # Warnings to repeat whenever the data is opened.
    statements: Sequence[str] = ()  # Likewise, but for choices that are probably right.
    skipped: Sequence[str] = ()  # "name: reason"
    uses_seeds = False  # Whether it crops or changes items at random.
    uses_global_rng = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        """As they are stored. `seeds`, one an item, fix all that is random about it."""

    def whole(self, index: int, longest: int = LONGEST_SIDE) -> Samples:
        """A batch of one item, which a view of crops leaves uncropped. It cuts an image to the `longest` side."""
        return self.samples([index])

    def sizes(self) -> np.ndarray:
        """The height and width of each `whole` image, as far as they are known without reading it."""
        return np.tile(self.item_shape[-2:], (len(self), 1))

    def content_keys(self, of_files: bool = False) -> list[np.ndarray]:
        """For each set that it draws from, a `history` key to each item's content or its file's bytes."""
        return [self._keys_by_reading]

    @cached_property
    def _keys_by_reading(self) -> np.ndarray:
        """Reading a large set could take hours, so its items are known by their places."""
        contents = map(self._content if len(self) <= MOST_KEYED_BY_CONTENT else b"%d".__mod__, range(len(self)))
        return np.fromiter(map(key_of, contents), KEY)

    def _content(self, index: int) -> Any:
        return self.samples([index], [0])["target"].float().numpy().tobytes()

    def stems(self) -> list[Sequence[str]]:
        """Likewise, the items' names."""
        return [[*map(str, range(len(self)))]]

    def part(self, masks: list[np.ndarray], fixed: bool = False) -> "TrainingSet":
        """The items that masks over its `content_keys` choose. Where `fixed`, a view crops them alike each time."""
        return Part(self, np.flatnonzero(masks[0]))

    @property
    def summary(self) -> str:
        """For the start-up line: what was found, and what is held out."""
        return f"{len(self.held_out):,} more held out ({self.origin})" if self.held_out else ""

    def files(self) -> dict[str, tuple[str, str]]:
        """A digest and the class of each item, by name. Empty where only reading them all could tell."""
        return {}

    def class_sizes(self) -> list[int] | None:
        """None where only reading all items could tell."""
        return None

    def to_net(self, stored: Samples, device: torch.device, dtype: torch.dtype, channels_last: bool = False) -> Samples:
        return {name: self.fields[name].to_net(each.to(device), dtype, channels_last) for name, each in stored.items()}

    def fetch(self, indices: Indices) -> tuple[Tensor, Tensor]:
        """The targets and their labels."""
        samples = self.samples(indices)
        return samples["target"], samples["label"]

    def targets(self, indices: Indices) -> Tensor:
        """As the nets take them."""
        return self.target.to_net(self.fetch(indices)[0], torch.float32)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        """(target, label) or (input, target), as a user's own data set yields them."""
        sample = {
            name: each[0].contiguous() for name, each in self.samples([range(len(self))[operator.index(index)]]).items()
        }
        label = sample["label"] if self.condition else int(sample["label"])
        return (sample["input"], sample["target"]) if "input" in sample else (sample["target"], label)

    @property
    def target(self) -> Field:
        return self.fields["target"]

    @property
    def item_shape(self) -> tuple[int, ...]:
        return self.target.shape

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return self.fields["input"].shape if "input" in self.fields else None

    @property
    def is_images(self) -> bool:
        return isinstance(self.target, Image) and len(self.item_shape) == 3

    @property
    def label(self) -> Label:
        return label if isinstance(label := self.fields["label"], Label) else Label()

    @property
    def condition(self) -> Vector | None:
        """The label, if that is a vector."""
        return self.label if isinstance(self.label, Vector) else None

    @property
    def class_names(self) -> list[str]:
        return [] if self.condition else list(self.label.names)

    def describe(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data. `stored.Description.field` puts the fields together again."""
        given, general = self.fields.get("input"), ("shape", "value_ranges", "names")
        return {
            "class_names": self.class_names,
            "condition": self.condition and TypeAdapter(Vector).dump_python(self.condition, mode="json"),
            "item_shape": list(self.item_shape),
            "input_shape": given and list(given.shape),
            "value_ranges": dict(self.target.value_ranges),
            "input_value_ranges": dict((given or self.target).value_ranges),
            "is_images": self.is_images,
            "kinds": {
                name: {key: value for key, value in field.describe().items() if key not in general}
                for name, field in self.fields.items()
                if field is not self.condition
            },
            "fingerprint": self.fingerprint,
        }


class Part(TrainingSet):
    """Some items of another training set."""

    def __init__(self, whole: TrainingSet, places: np.ndarray) -> None:
        self._whole, self._places = whole, places.astype(np.int64)
        self.fields, self.uses_seeds, self.uses_global_rng = whole.fields, whole.uses_seeds, whole.uses_global_rng
        self.notes, self.statements, self.skipped = whole.notes, whole.statements, whole.skipped
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + self._places.tobytes()).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._places)

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        return self._whole.samples(self._places[np.asarray(indices, np.int64)], seeds)

    def content_keys(self, of_files: bool = False) -> list[np.ndarray]:
        return [keys[self._places] for keys in self._whole.content_keys(of_files)]

    def stems(self) -> list[Sequence[str]]:
        return [[stems[place] for place in self._places] for stems in self._whole.stems()]

    def files(self) -> dict[str, tuple[str, str]]:
        return self._whole.files()
