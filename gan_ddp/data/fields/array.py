"""Floats of any shape, which reach the nets as they are."""

import io
from collections.abc import Iterable
from itertools import chain
from typing import BinaryIO

import numpy as np
from torch import Tensor

from gan_ddp.data.fields.field import Field, Frame, Opener
from gan_ddp.data.fields.image import Image
from gan_ddp.data.limits import UnusableFile
from gan_ddp.data.pixels import are_pictures


class Array(Field):
    kind = "array"
    suffixes = (".npy",)

    def decode(self, content: bytes) -> Frame:
        try:
            values = np.moveaxis(np.lib.format.read_array(io.BytesIO(content)).astype(np.float32), 0, -1)
        except ValueError as error:
            raise UnusableFile(f"it is no array of numbers ({error})") from error
        if values.ndim != len(self.shape):
            raise UnusableFile(f"it has {values.ndim} axes, and not {len(self.shape)}")
        return Frame(values)

    def pictures(self, batch: Tensor) -> Tensor | None:
        return batch if are_pictures(batch) else None

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        np.save(file, sample.numpy(force=True))

    def write_all(self, samples: Iterable[tuple[str, Tensor]], count: int, open_file: Opener) -> None:
        """As one array, of which only a row is in memory at a time."""
        rows = (sample.numpy() for _, sample in samples)
        first = next(rows)
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape)}
        with open_file("samples.npy") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(row.tobytes() for row in chain([first], rows))

    def in_files(self) -> Field:
        """Floats with a picture's shape have mostly come from image files, through `ToTensor`."""
        return Image(self.shape, self.value_ranges) if len(self.shape) == 3 and self.shape[0] in (1, 3) else self
