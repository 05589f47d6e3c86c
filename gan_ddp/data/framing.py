"""The part of an image that crops are taken from: all of it or one half, at full size or resized."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from gan_ddp.config.schema import Resolution, simplest
from gan_ddp.data.decoding import ImageFormat, RawImage, UnusableImage, decode_whole, to_size

_MOST_LABELS_IN_A_MAP = 64
_JPEG_BLOCK = 16


class Frame(NamedTuple):
    pixels: np.ndarray  # H x W x C, with 1 or 3 channels.
    size: tuple[int, int]  # Height and width before resizing.
    is_grey: bool


@dataclass(frozen=True)
class Framing:
    side: Resolution | None = None  # None: full size. Fingerprints hold the names of these fields.
    fit: Literal["crop", "pad"] = "crop"
    half: Literal["left", "right"] | None = None
    label_maps: bool | None = False  # None: not known until `settled`.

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
            except UnusableImage:  # The scan names it.
                continue
        return replace(self, label_maps=votes.count(True) > 3 * votes.count(False))

    def __call__(self, raw: RawImage) -> Frame:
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
            raise UnusableImage(f"it is {image.width} pixels wide, so it is not two equal halves")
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
