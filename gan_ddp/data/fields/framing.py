"""The part of an image that crops are taken from: all of it or one half, at full size or resized."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np
from PIL import Image

from gan_ddp.config.schema import Resolution, simplest
from gan_ddp.data.fields.field import Frame
from gan_ddp.data.images.decoding import (
    IMAGE_SUFFIXES,
    ImageFormat,
    RawImage,
    UnusableFile,
    decode_whole,
    decode_with_size,
    to_size,
)

_MOST_LABELS_IN_A_MAP = 64
_JPEG_BLOCK = 16


@dataclass(frozen=True)
class Framing:
    side: Resolution | None = None  # None: full size. Fingerprints hold the names of these fields.
    fit: Literal["crop", "pad"] = "crop"
    half: Literal["left", "right"] | None = None
    label_maps: bool | None = False  # None: not known until `settled`.
    channels: int | None = field(default=None, repr=False)  # If set, the image is final, and JPEG may skip detail.

    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES

    def __post_init__(self) -> None:
        object.__setattr__(self, "side", self.side and simplest(self.side))  # A manifest gives a list.

    def settled(self, examples: Iterable[RawImage]) -> "Framing":
        """With `label_maps` judged from some examples, unless it is given."""
        if self.label_maps is not None:
            return self
        votes = []
        for raw in examples:
            try:
                votes.append(_is_label_map(self._part(raw)))
            except UnusableFile:  # The scan names it.
                continue
        return replace(self, label_maps=votes.count(True) > 3 * votes.count(False))

    def identity(self) -> tuple[object, ...]:
        return self.side, self.channels, self.fit

    def decode(self, raw: RawImage) -> Frame:
        if self.side and self.channels:
            return Frame(*decode_with_size(raw, ImageFormat(self.side, self.channels, self.fit)), self.channels == 1)
        image = self._part(raw)
        size, is_grey = (image.height, image.width), self._is_grey(image, raw)
        if self.side is not None:
            image = to_size(image, ImageFormat(self.side, 3, self.fit), blend=not self.label_maps)
        return Frame(np.atleast_3d(np.asarray(image)), size, is_grey)

    def _part(self, raw: RawImage) -> Image.Image:
        image = decode_whole(raw)
        if self.half is None:
            return image
        if image.width % 2:
            raise UnusableFile(f"it is {image.width} pixels wide, so it is not two equal halves")
        left = 0 if self.half == "left" else image.width // 2
        return image.crop((left, 0, left + image.width // 2, image.height))

    def _is_grey(self, image: Image.Image, raw: RawImage) -> bool:
        if self.half is not None and isinstance(raw, bytes) and raw.startswith(b"\xff\xd8"):
            seam = min(_JPEG_BLOCK, image.width // 2)  # JPEG bleeds the other half's colours across it.
            left = 0 if self.half == "left" else seam
            image = image.crop((left, 0, left + image.width - seam, image.height))
        first, *others = image.split()
        return all(band == first for band in others)


def _is_label_map(image: Image.Image) -> bool | None:
    """Few colours, in areas: thin lines on a background would break without blending. A blank image says nothing."""
    colours = image.getcolors(_MOST_LABELS_IN_A_MAP)
    if colours is None or len(colours) == 1:
        return None if colours else False
    pixels = np.atleast_3d(np.asarray(image))
    here = pixels[:-1, :-1]
    foreground = (here != np.array(max(colours)[1])).any(axis=2)
    flat = ((here == pixels[1:, :-1]) & (here == pixels[:-1, 1:])).all(axis=2)
    return bool(2 * (flat & foreground).sum() > foreground.sum())
