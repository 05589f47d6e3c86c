"""The data as the trainer sees it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

Indices = Sequence[int] | np.ndarray | Tensor


class Samples(NamedTuple):
    items: Tensor  # What G should learn to make.
    labels: Tensor
    inputs: Tensor | None = None  # What G is given, where the data has that.


class TrainingSet(Dataset[tuple[Tensor, int]], ABC):
    """Items are (uint8 C x H x W, label), or (a user's float tensor, label) where `is_images` is false."""

    class_names: list[str]  # Empty for unlabelled data, whose labels are all 0.
    item_shape: tuple[int, ...]
    fingerprint: str  # Of content, order and format; not of paths or dates.
    input_shape: tuple[int, ...] | None = None  # None: the data has no inputs for G.
    held_out: "TrainingSet | None" = None  # Never trained on, for scores and previews.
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

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        items, labels = self.fetch([range(len(self))[operator.index(index)]])
        return items[0].contiguous(), int(labels[0])
