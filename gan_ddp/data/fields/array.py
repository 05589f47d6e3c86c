"""Floats of any shape, which are stored as the nets take them."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from torch import Tensor

from gan_ddp.data.fields.field import Field, Frame, Opener
from gan_ddp.data.fields.image import Image
from gan_ddp.data.images.axes import read_array
from gan_ddp.data.images.pages import write_rows
from gan_ddp.data.limits import UnusableFile
from gan_ddp.data.pixels import as_pictures

_OF_PICTURES = [(-1, 1), (0, 1), (0, 255)]


class Array(Field):
    """Their files hold them in the user's units."""

    kind = "array"
    suffixes = (".npy",)

    def decode(self, content: bytes) -> Frame:
        values = read_array(content).astype(np.float32)
        if values.ndim != len(self.shape):
            raise UnusableFile(f"it has {values.ndim} axes, and not {len(self.shape)}")
        if ends := self.value_ranges.get("float"):
            values = (values - ends[0]) * (2 / (ends[1] - ends[0])) - 1
        return Frame(np.moveaxis(values, 0, -1))

    def pictures(self, batch: Tensor) -> Tensor | None:
        return as_pictures(batch) if batch.ndim in (4, 5) else None

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        np.save(file, self._in_units(sample))

    def write_all(self, samples: Iterable[tuple[str, Tensor]], count: int, open_file: Opener) -> None:
        with open_file("samples.npy") as file:
            write_rows((self._in_units(sample) for _, sample in samples), count, file)

    def in_files(self) -> Field:
        """Floats with a picture's shape have mostly come from image files, through `ToTensor`."""
        if len(self.shape) != 3 or self.shape[0] not in (1, 3):
            return self
        return Image(self.shape, {kind: ends for kind, ends in self.value_ranges.items() if ends not in _OF_PICTURES})

    def _in_units(self, sample: Tensor) -> np.ndarray:
        values, ends = sample.numpy(force=True), self.value_ranges.get("float")
        return (values + 1) * ((ends[1] - ends[0]) / 2) + ends[0] if ends else values
