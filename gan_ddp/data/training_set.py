"""The data as the trainer sees it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gan_ddp.data.pixels import to_net_input

Indices = Sequence[int] | np.ndarray | Tensor


class Samples(NamedTuple):
    items: Tensor  # What G should learn to make.
    labels: Tensor
    inputs: Tensor | None = None  # What G is given, where the data has that.

    def for_nets(
        self, device: torch.device, dtype: torch.dtype, channels_last: bool = False
    ) -> tuple[Tensor, Tensor, Any]:
        inputs = None if self.inputs is None else to_net_input(self.inputs, device, dtype, channels_last)
        return to_net_input(self.items, device, dtype, channels_last), self.labels.to(device), inputs


class TrainingSet(Dataset[tuple[Tensor, int]], ABC):
    """Items are (uint8 C x H x W, label), or (a user's float tensor, label) where `is_images` is false."""

    class_names: list[str]  # Empty for unlabelled data, whose labels are all 0.
    item_shape: tuple[int, ...]
    fingerprint: str  # Of content, order and format; not of paths or dates.
    input_shape: tuple[int, ...] | None = None  # None: the data has no inputs for G.
    held_out: "TrainingSet | None" = None  # Never trained on, for scores and previews.
    value_ranges: Mapping[str, tuple[float, float]] = {}  # Black and white, for samples that are not plain bytes.
    input_value_ranges: Mapping[str, tuple[float, float]] = {}
    summary = ""  # For the start-up line: what was found, and what is held out.
    is_images = True
    uses_seeds = False  # Whether it crops or changes items at random.
    uses_global_rng = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: Indices, seeds: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Stacked items and int64 labels. `seeds`, one an item, fix all that is random about it."""

    def samples(self, indices: Indices, seeds: Sequence[int] | None = None) -> Samples:
        """As `fetch`, with the inputs."""
        return Samples(*self.fetch(indices, seeds))

    def files(self) -> dict[str, tuple[str, str]]:
        """A digest and the class of each item, by name. Empty where only reading them all could tell."""
        return {}

    def describe(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data."""
        shapes = {"item_shape": list(self.item_shape), "input_shape": self.input_shape and list(self.input_shape)}
        return {
            "class_names": list(self.class_names),
            **shapes,
            "value_ranges": dict(self.value_ranges),
            "input_value_ranges": dict(self.input_value_ranges),
            "is_images": self.is_images,
            "fingerprint": self.fingerprint,
        }

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        items, labels = self.fetch([range(len(self))[operator.index(index)]])
        return items[0].contiguous(), int(labels[0])
