"""Pictures, stored in 8 bits."""

from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from gan_ddp.config.schema import LONGEST_SIDE
from gan_ddp.data.fields.field import Field
from gan_ddp.data.images.decoding import IMAGE_SUFFIXES, ImageFormat, as_image, decode
from gan_ddp.data.images.scale import Scale
from gan_ddp.data.pixels import are_pictures, to_float, to_uint8


@dataclass(frozen=True)
class Image(Field):
    """`images.Framing` prepares their files for the store, as that depends on the task too."""

    fit: Literal["crop", "pad"] = "crop"

    kind = "image"
    can_mirror = True
    suffixes = (".png", *IMAGE_SUFFIXES)

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or self.shape[0] > 4 or max(self.shape) > LONGEST_SIDE:
            raise ValueError("that is no shape of an image")

    def crop(self, values: Any, corner: Any) -> np.ndarray:
        if (crop := super().crop(values, corner)).shape[2] == self.shape[0]:
            return crop
        return np.atleast_3d(np.asarray(as_image(crop).convert("L" if self.shape[0] == 1 else "RGB")))

    def to_net(self, stored: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        if channels_last:  # With one channel, torch would take the strides for ordinary ones.
            return to_float(stored.permute(0, 2, 3, 1).contiguous(), dtype).permute(0, 3, 1, 2)
        return to_float(stored, dtype).contiguous()

    def to_stored(self, outputs: Tensor) -> Tensor:
        return to_uint8(outputs)

    def pictures(self, batch: Tensor) -> Tensor | None:
        return batch if are_pictures(batch) else None

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        to_picture(sample).save(file, format="PNG")

    def _as_in_training(self, content: bytes) -> np.ndarray:
        return decode(Scale(self.value_ranges)(content), ImageFormat(self.shape[1:], self.shape[0], self.fit))


def to_picture(image: Tensor) -> PIL.Image.Image:
    """From C x H x W in [-1, 1]."""
    return PIL.Image.fromarray(to_uint8(image).cpu().permute(1, 2, 0).squeeze(2).numpy())
