"""An image's samples as they are stored, and their way to 8 bits once black and white are known."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from gan_ddp.data.limits import UnusableFile

Range = tuple[float, float]  # The values of black and of white.
REMARK = "remark"  # The key in an image's `info` for what its reader left out or assumed.
_FILL = 1e30  # Maps mark missing data with the largest float that there is.
_SAMPLES_AT_ONCE = 2**22


class Extent(NamedTuple):
    lowest: float
    highest: float
    low: float  # These two leave out a few pixels at each end, which may be dead or hot.
    high: float
    is_colour: bool


@dataclass(frozen=True)
class DeepImage:
    samples: np.ndarray  # H x W x C, with 1 or 3 channels.
    alpha: np.ndarray | None = None  # H x W.
    info: dict[Any, Any] = field(default_factory=dict)  # As Pillow's, for the profile and the orientation.
    bits: int | None = None  # If the file packs its samples into fewer than their type has.
    no_data: float | None = None
    white_is_zero: bool = False
    is_premultiplied: bool = False

    @classmethod
    def of_array(cls, pixels: np.ndarray, info: dict[Any, Any]) -> "DeepImage":
        """The last of two or four channels is alpha."""
        pixels = np.atleast_3d(pixels)
        return cls(pixels, None, info) if pixels.shape[2] % 2 else cls(pixels[..., :-1], pixels[..., -1], info)

    @property
    def kind(self) -> str:
        """Images of one kind share a scale."""
        dtype = self.samples.dtype
        names = {"f": "float", "b": "bool", "u": "uint{}", "i": "int{}"}
        return names[dtype.kind].format(self.bits or 8 * dtype.itemsize)

    def extent(self) -> Extent:
        extents = []
        for rows in self._blocks():
            known = self._is_known(self.samples[rows])
            if self.alpha is not None and (visible := self.alpha[rows, :, None] != 0).any():
                known &= visible
            if (values := self.samples[rows][known]).size:
                few = min(4 * self.samples.shape[2] + values.size // 10_000, values.size // 16)
                values.partition(places := [0, values.size - 1, few, values.size - 1 - few])
                extents.append(values[places].astype(float).tolist())
        if not extents:
            raise UnusableFile("none of its values is finite and marked as data")
        lowest, highest, low, high = zip(*extents, strict=True)
        return Extent(min(lowest), max(highest), min(low), max(high), self.samples.shape[2] > 1)

    def in_bytes(self, black: float, white: float) -> Image.Image:
        """Upright, in mode L, LA, RGB or RGBA. Missing data is black."""
        height, width, channels = self.samples.shape
        pixels = np.empty((height, width, channels + (self.alpha is not None)), np.uint8)
        ends = (white, black) if self.white_is_zero else (black, white)
        for rows in self._blocks():
            pixels[rows, :, :channels] = _stretched(self.samples[rows], *ends) * self._is_known(self.samples[rows])
        if self.alpha is not None:
            ends = _ends_of_alpha(self.alpha, black, white)
            for rows in self._blocks():
                pixels[rows, :, -1] = _stretched(self.alpha[rows], *ends)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.is_premultiplied:
            image = Image.frombytes(f"{image.mode[:-1]}a", image.size, pixels.data).convert(image.mode)
        image.info = {key: value for key, value in self.info.items() if key != "transparency"}
        with suppress(Exception):  # Broken EXIF data does not spoil the pixels.
            ImageOps.exif_transpose(image, in_place=True)
        return image

    def _blocks(self) -> Iterator[slice]:
        """Rows a few at a time, as a copy in floats takes many times the image's memory."""
        rows = max(_SAMPLES_AT_ONCE // self.samples[0].size, 1)
        return (slice(start, start + rows) for start in range(0, len(self.samples), rows))

    def _is_known(self, samples: np.ndarray) -> np.ndarray:
        known = np.abs(samples) < np.float64(_FILL) if samples.dtype.kind == "f" else np.ones(samples.shape, bool)
        return known if self.no_data is None else known & (samples != self.no_data)


def _stretched(samples: np.ndarray, black: float, white: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        scaled = (samples.astype(np.float64) - black) * (255 / (white - black))
    return np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).round().astype(np.uint8)


def _ends_of_alpha(alpha: np.ndarray, black: float, white: float) -> Range:
    """Alpha may share the colours' scale, as in 12-bit images, or keep to that of its type."""
    if alpha.dtype.kind in "bf":
        return (0, 1) if 0 <= alpha.min() <= alpha.max() <= 1 else (black, white)
    return 0, white if alpha.itemsize > 1 and 0 < alpha.max() <= white else np.iinfo(alpha.dtype).max
