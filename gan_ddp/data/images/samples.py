"""An image's samples as its file stores them, and their way to levels and back once black and white are known.

Levels run from 0 for black to 255 for white. Those of an 8-bit image are bytes, and all others are floats.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from gan_ddp.data.limits import UnusableFile

Range = tuple[float, float]  # The values of black and of white.
REMARK = "remark"  # The key in an image's `info` for what its reader left out or assumed.
SHALLOW = ("uint8", "bool")
_FILL = 1e30  # Maps mark missing data with the largest float that there is.
_SAMPLES_AT_ONCE = 2**22


class Extent(NamedTuple):
    lowest: float
    highest: float
    low: float  # These two leave out a few pixels at each end, which may be dead or hot.
    high: float


@dataclass(frozen=True)
class DeepImage:
    samples: np.ndarray  # H x W x C or, for a volume, D x H x W x C.
    alpha: np.ndarray | None = None  # H x W.
    info: dict[Any, Any] = field(default_factory=dict)  # As Pillow's, for the profile and the orientation.
    bits: int | None = None  # If the file packs its samples into fewer than their type has.
    no_data: float | None = None
    white_is_zero: bool = False
    is_premultiplied: bool = False
    is_array: bool = False

    @classmethod
    def of_pixels(cls, pixels: np.ndarray, info: dict[Any, Any]) -> "DeepImage":
        """The last of two or four channels is alpha."""
        pixels = np.atleast_3d(pixels)
        return cls(pixels, None, info) if pixels.shape[2] % 2 else cls(pixels[..., :-1], pixels[..., -1], info)

    @property
    def kind(self) -> str:
        """Images of one kind share a scale."""
        dtype = self.samples.dtype
        names = {"f": "float", "b": "bool", "u": "uint{}", "i": "int{}"}
        return names[dtype.kind].format(self.bits or 8 * dtype.itemsize)

    @property
    def channels(self) -> int:
        return self.samples.shape[-1]

    @property
    def has_bands(self) -> bool:
        """Whether its channels may be measurements of any kind, where a picture has grey or colours."""
        is_picture = self.channels in (1, 3) and self.samples.ndim == 3
        return not is_picture or (self.is_array and self.kind not in SHALLOW)

    @property
    def scales(self) -> list[str]:
        """The name of each scale that it needs. Colours share one, and bands and floats have one each."""
        is_shared = self.channels == 1 or self.kind in SHALLOW or not (self.has_bands or self.kind == "float")
        return [self.kind] if is_shared else [f"{self.kind}/{channel}" for channel in range(self.channels)]

    def as_picture(self) -> "DeepImage":
        """With only grey or three colours."""
        if self.samples.ndim > 3:
            raise UnusableFile("it is a volume, and the others are pictures")
        if self.channels in (1, 3):
            return self
        if self.is_array and self.kind == "uint8" and self.channels <= 4:
            return self.of_pixels(self.samples, self.info)
        kept = 3 if self.channels > 3 else 1
        count = self.channels + (self.alpha is not None)
        remark = f"have {count} bands, of which the first {'three are' if kept == 3 else 'is'} used"
        return replace(self, samples=self.samples[..., :kept], info=self.info | {REMARK: remark})

    def upright(self) -> "DeepImage":
        orientation = 1
        with suppress(Exception):  # Broken EXIF data does not spoil the pixels.
            (exif := Image.Exif()).load(self.info["exif"])
            orientation = int(exif[ExifTags.Base.Orientation])

        def turned(values: np.ndarray) -> np.ndarray:
            values = values.swapaxes(0, 1) if 4 < orientation <= 8 else values
            return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

        alpha, info = None if self.alpha is None else turned(self.alpha), self.info | {"exif": None}
        return replace(self, samples=turned(self.samples), alpha=alpha, info=info)

    def extents(self) -> list[Extent]:
        """One for each of its `scales`."""
        count = len(self.scales)
        return [self._extent(slice(None) if count == 1 else slice(at, at + 1)) for at in range(count)]

    def _extent(self, channels: slice) -> Extent:
        extents = []
        for rows in _blocks(self.samples):
            known = self.is_known(samples := self.samples[rows][..., channels])
            if self.alpha is not None and (visible := self.alpha[rows, :, None] != 0).any():
                known &= visible
            if (values := samples[known]).size:
                few = 0 if self.is_array else min(4 * samples.shape[-1] + values.size // 10_000, values.size // 16)
                values.partition(places := [0, values.size - 1, few, values.size - 1 - few])
                extents.append(values[places].astype(float).tolist())
        if not extents:
            raise UnusableFile("none of its values is finite and marked as data")
        lowest, highest, low, high = zip(*extents, strict=True)
        return Extent(min(lowest), max(highest), min(low), max(high))

    def in_levels(self, ranges: list[Range], clip: bool = True) -> np.ndarray:
        """With any alpha as a last channel. Missing data is black."""
        black, white = np.array(ranges).T[:: -1 if self.white_is_zero else 1]
        is_shallow, channels = self.kind in SHALLOW, self.channels
        shape = (*self.samples.shape[:-1], channels + (self.alpha is not None))
        levels = np.empty(shape, np.uint8 if is_shallow else np.float32)
        opaque = self.alpha_range(ranges)
        for rows in _blocks(self.samples):
            values = np.where(self.is_known(self.samples[rows]), _stretched(self.samples[rows], black, white), 0)
            if self.alpha is not None:
                alpha = np.nan_to_num(_stretched(self.alpha[rows, :, None], *opaque)).clip(0, 255)
                values = values * 255 / np.maximum(alpha, 1e-3) if self.is_premultiplied else values
                values = np.concatenate([values, alpha], axis=-1)
            values = values.clip(0, 255) if clip or is_shallow else values
            levels[rows] = values.round() if is_shallow else values
        return levels

    def alpha_range(self, ranges: list[Range]) -> Range:
        """Alpha may share the colours' scale, as in 12-bit images, or keep to that of its type."""
        alpha, (black, white) = self.alpha, ranges[0]
        if alpha is None:
            return usual_alpha(self.samples.dtype)
        if alpha.dtype.kind in "bf":
            return (0, 1) if 0 <= alpha.min() <= alpha.max() <= 1 else (black, white)
        return (0, white) if alpha.itemsize > 1 and 0 < alpha.max() <= white else usual_alpha(alpha.dtype)

    def is_known(self, samples: np.ndarray) -> np.ndarray:
        known = np.abs(samples) < np.float64(_FILL) if samples.dtype.kind == "f" else np.ones(samples.shape, bool)
        return known if self.no_data is None else known & (samples != self.no_data)


def in_units(levels: np.ndarray, ranges: list[Range], dtype: np.dtype) -> np.ndarray:
    """The inverse of `DeepImage.in_levels`, for colours or bands."""
    black, white = np.array(ranges).T
    values = np.nan_to_num(levels).astype(np.float64) * ((white - black) / 255) + black
    if dtype.kind != "f":
        values = values.round().clip(*((0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)))
    return values.astype(dtype)


def usual_alpha(dtype: np.dtype) -> Range:
    return 0, np.iinfo(dtype).max if dtype.kind in "iu" else 1


def type_for(kind: str, ranges: list[Range]) -> np.dtype:
    """In which to store samples of that kind."""
    if kind == "float":  # Single precision cannot tell 1e9 from 1e9 + 1.
        return np.dtype("f8" if any(max(-black, white) > 256 * (white - black) for black, white in ranges) else "f4")
    if kind == "bool":
        return np.dtype(bool)
    signed, _, bits = kind.partition("int")
    return np.dtype(f"{signed}int{next(width for width in (8, 16, 32, 64) if width >= int(bits))}")


def _blocks(samples: np.ndarray) -> Iterator[slice]:
    """Rows a few at a time, as a copy in floats takes many times the image's memory."""
    rows = max(_SAMPLES_AT_ONCE // samples[0].size, 1)
    return (slice(start, start + rows) for start in range(0, len(samples), rows))


def _stretched(samples: np.ndarray, black: Any, white: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return (samples.astype(np.float64) - black) * (255 / (white - black))
