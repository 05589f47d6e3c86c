"""One class a sample, by its number."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gan_ddp.data.fields.field import Field


@dataclass(frozen=True)
class Label(Field):
    """Without `names`, the data has no classes and every label is 0."""

    shape: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    kind = "class"

    def to_net(self, stored: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        return stored

    def in_turn(self, numbers: Tensor) -> Tensor:
        """A label for each number, such as a seed, that is typical of the data."""
        return numbers % len(self.names)
