"""The data as the trainer sees it: samples, each of which is tensors by name."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gan_ddp.data.fields import Field, Image, Label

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
    summary = ""  # For the start-up line: what was found, and what is held out.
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

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        """(target, label) or (input, target), as a user's own data set yields them."""
        sample = {
            name: each[0].contiguous() for name, each in self.samples([range(len(self))[operator.index(index)]]).items()
        }
        return (sample["input"], sample["target"]) if "input" in sample else (sample["target"], int(sample["label"]))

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
        return isinstance(self.target, Image)

    @property
    def class_names(self) -> list[str]:
        return list(label.names) if isinstance(label := self.fields["label"], Label) else []

    def describe(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data. `stored.Description.field` puts the fields together again."""
        given, general = self.fields.get("input"), ("shape", "value_ranges", "names")
        return {
            "class_names": self.class_names,
            "item_shape": list(self.item_shape),
            "input_shape": given and list(given.shape),
            "value_ranges": dict(self.target.value_ranges),
            "input_value_ranges": dict((given or self.target).value_ranges),
            "is_images": self.is_images,
            "kinds": {
                name: {key: value for key, value in field.describe().items() if key not in general}
                for name, field in self.fields.items()
            },
            "fingerprint": self.fingerprint,
        }
