"""Pictures, and anything else that is sampled on a grid. They are stored as levels: see `images.samples`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, Literal

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from gan_ddp.config.schema import LONGEST_SIDE
from gan_ddp.data.fields.field import Field, Opener
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.axes import in_axes
from gan_ddp.data.images.decoding import IMAGE_SUFFIXES
from gan_ddp.data.images.levels import cut_out_in_units, with_channels
from gan_ddp.data.images.pages import read_pages, suffix_for, write_pages, write_rows
from gan_ddp.data.images.samples import DeepImage, Range, in_units, type_for, usual_alpha
from gan_ddp.data.images.scale import Scale, are_deep, kind_of
from gan_ddp.data.limits import UnusableFile
from gan_ddp.data.pixels import as_pictures, first_colours, to_float, to_levels, to_uint8

_BYTES: list[Range] = [(0, 255)]


@dataclass(frozen=True)
class Image(Field):
    """Grey or colours, and with two or four channels those on white and then alpha.

    `Framing` prepares their files for the store. What it did to them is noted here, so that `apply` can do the same.
    """

    fit: Literal["crop", "pad"] = "crop"
    resized_to: tuple[int, int] | None = None  # Set if the files had quite another size.
    blends: bool = True  # False for label maps.
    clips: bool = True  # Whether training cut off values outside their range.
    had_alpha: bool = False  # Whether the files were cut-outs.

    kind = "image"
    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or self.shape[0] > 4 or max(self.shape) > LONGEST_SIDE:
            raise ValueError("that is no shape of an image")

    @property
    def bands(self) -> int:
        return 0

    @property
    def has_alpha(self) -> bool:
        return not self.bands and self.shape[0] in (2, 4)

    @property
    def can_mirror(self) -> bool:
        return True

    @property
    def suffix(self) -> str:
        return suffix_for(self._page(torch.zeros(self.shape[0], *[1] * (len(self.shape) - 1))))

    def units(self, preferred: str | None = None) -> tuple[np.dtype, list[Range]]:
        """The type and the ranges in which results are written. Of several kinds of sample, the finest is taken."""
        kinds = {kind_of(scale) for scale in self.value_ranges}
        if not kinds:
            return np.dtype(np.uint8), _BYTES
        finest = max(sorted(kinds), key=lambda kind: (kind == "float", type_for(kind, []).itemsize))
        kind = preferred if preferred is not None and preferred in kinds else finest
        names = (
            [kind] if kind in self.value_ranges else [f"{kind}/{at}" for at in range(self.shape[0] - self.has_alpha)]
        )
        ranges = [self.value_ranges[name] for name in names]
        return type_for(kind, ranges), ranges

    def crop(self, values: Any, corner: Any) -> np.ndarray:
        return with_channels(super().crop(values, corner), self.shape[0])

    def to_net(self, stored: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        if channels_last and stored.ndim == 4:  # With one channel, torch would take the strides for ordinary ones.
            return to_float(stored.permute(0, 2, 3, 1).contiguous(), dtype).permute(0, 3, 1, 2)
        return to_float(stored, dtype).contiguous()

    def as_saved(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(-1, 1) if are_deep(self.value_ranges) else to_float(to_uint8(outputs))

    def pictures(self, batch: Tensor) -> Tensor | None:
        return first_colours(batch)

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        write_pages([self._page(sample)], file)

    def _page(self, sample: Tensor) -> DeepImage:
        levels, (dtype, ranges) = to_levels(sample).clamp_(0, 255).movedim(0, -1).numpy(force=True), self.units()
        if not self.has_alpha:
            return DeepImage(in_units(levels, ranges, dtype))
        return DeepImage.of_pixels(cut_out_in_units(levels, ranges, usual_alpha(dtype), dtype), {})

    def _as_in_training(self, content: bytes, name: str) -> np.ndarray:
        framing = Framing(self.shape[-2:], self.fit, None, not self.blends, self.shape[0], self.bands)
        raw = next(read_pages(content, getattr(self, "axes", None))) if self.bands else content
        values = framing.decode(Scale(self.value_ranges, bands=self.bands)(raw)).values
        if values.ndim != len(self.shape):
            raise UnusableFile(f"it has {values.ndim - 1} sides, and the model's data had {len(self.shape) - 1}")
        return values


@dataclass(frozen=True)
class Bands(Image):
    """Any number of measurements for each point of a plane or a volume. With `axes`, they came from arrays."""

    axes: str | None = None

    kind = "bands"
    suffixes = (".npy", *IMAGE_SUFFIXES)

    def __post_init__(self) -> None:
        if len(self.shape) not in (3, 4) or max(self.shape) > LONGEST_SIDE:
            raise ValueError("that is no shape of an image or a volume")

    @property
    def bands(self) -> int:
        return self.shape[0]

    @property
    def can_mirror(self) -> bool:
        """A band may be a flow's speed across, whose sign would have to change too."""
        return self.bands == 1 or not are_deep(self.value_ranges) or (self.bands == 3 and len(self.value_ranges) == 1)

    def pictures(self, batch: Tensor) -> Tensor | None:
        return as_pictures(batch)

    def write_all(self, samples: Iterable[tuple[str, Tensor]], count: int, open_file: Opener) -> None:
        if self.axes is None:
            return super().write_all(samples, count, open_file)
        with open_file("samples.npy") as file:
            return write_rows((in_axes(self._page(each).samples, self.axes) for _, each in samples), count, file)

    def _page(self, sample: Tensor) -> DeepImage:
        levels, (dtype, ranges) = to_levels(sample).movedim(0, -1).numpy(force=True), self.units()
        levels = levels.clip(0, 255) if self.clips else levels
        return DeepImage(in_units(levels, ranges, dtype), info={"axes": self.axes, "is_tiff": True})


def to_picture(image: Tensor) -> PIL.Image.Image:
    """From C x H x W in [-1, 1]."""
    return PIL.Image.fromarray(to_uint8(first_colours(image[None])[0]).cpu().permute(1, 2, 0).squeeze(2).numpy())
