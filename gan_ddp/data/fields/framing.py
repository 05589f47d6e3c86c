"""The part of an image that crops are taken from: all of it or one half, at full size or resized."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np

from gan_ddp.config.schema import Resolution, sides, simplest
from gan_ddp.data.fields.field import Frame
from gan_ddp.data.images.decoding import (
    IMAGE_SUFFIXES,
    SLIGHT_RESIZING,
    ImageFormat,
    RawImage,
    UnusableFile,
    decode_with_size,
)
from gan_ddp.data.images.levels import has_alpha, on_white, thumbnail, to_size, with_channels

_MOST_LABELS_IN_A_MAP = 64
_JPEG_BLOCK = 16
_LEAST_TRANSPARENCY = 0.01  # Less is a rounded corner, or an editor's slip.


@dataclass(frozen=True)
class Framing:
    side: Resolution | None = None  # None: full size. Fingerprints hold the names of these fields.
    fit: Literal["crop", "pad"] = "crop"
    half: Literal["left", "right"] | None = None
    label_maps: bool | None = False  # None: not known until `settled`.
    # If set, the image is final, and JPEG may skip detail. 0: as many as the source has.
    channels: int | None = field(default=None, repr=False)
    # How many channels are kept as they are. 0: the images are made pictures. None: as the source has them.
    bands: int | None = field(default=None, repr=False)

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

    def describe(self, sizes: np.ndarray, are_cut_out: np.ndarray) -> dict[str, Any]:
        """What it does to images of those heights and widths, as the attributes of their `Image`."""
        side = sides(self.side or 1)
        is_resized = self.side and abs(np.log(np.median(sizes.min(axis=1)) / min(side))) > np.log(SLIGHT_RESIZING)
        known = {"fit": self.fit, "resized_to": side if is_resized else None, "blends": not self.label_maps}
        return known | {"had_alpha": bool(are_cut_out.mean() >= 0.5)}

    def decode(self, raw: RawImage) -> Frame:
        """The levels of a picture are on white, and any alpha follows them. A volume keeps its size."""
        is_plain = not self.bands and getattr(raw, "dtype", np.uint8) == np.uint8
        if self.side and self.channels in (1, 3) and is_plain:
            return Frame(*decode_with_size(raw, ImageFormat(self.side, self.channels, self.fit)), self.channels == 1)
        levels = self._part(raw)
        size, is_grey = levels.shape[-3:-1], not self.bands and self._is_grey(levels, raw)
        is_cut_out = not self.bands and has_alpha(levels) and levels[..., -1].mean() < 255 * (1 - _LEAST_TRANSPARENCY)
        if self.side is not None and levels.ndim == 3:
            levels = to_size(levels, ImageFormat(self.side, 3, self.fit), blend=not self.label_maps)
        if self.channels and not self.bands:
            levels = with_channels(levels, self.channels)
        return Frame(levels, size, is_grey, bool(is_cut_out))

    def _part(self, raw: RawImage) -> np.ndarray:
        levels = raw if self.bands and isinstance(raw, np.ndarray) else on_white(raw)
        if self.half is None:
            return levels
        if (width := levels.shape[-2]) % 2:
            raise UnusableFile(f"it is {width} pixels wide, so it is not two equal halves")
        return np.split(levels, 2, axis=-2)[self.half == "right"]

    def _is_grey(self, levels: np.ndarray, raw: RawImage) -> bool:
        if self.half is not None and isinstance(raw, bytes) and raw.startswith(b"\xff\xd8"):
            seam = min(_JPEG_BLOCK, levels.shape[1] // 2)  # JPEG bleeds the other half's colours across it.
            levels = levels[:, : levels.shape[1] - seam] if self.half == "left" else levels[:, seam:]
        # A first row mostly tells, and is quick.
        return levels.shape[2] < 3 or all((rows[..., 1:3] == rows[..., :1]).all() for rows in (levels[:1], levels))


def _is_label_map(levels: np.ndarray) -> bool | None:
    """Few colours, in areas: thin lines on a background would break without blending. A blank image says nothing."""
    if levels.ndim > 3:
        return None
    colours = (image := thumbnail(levels)).getcolors(_MOST_LABELS_IN_A_MAP)
    if colours is None or len(colours) == 1:
        return None if colours else False
    here = levels[:-1, :-1]
    foreground = (np.atleast_3d(np.asarray(image))[:-1, :-1] != np.array(max(colours)[1])).any(axis=2)
    flat = ((here == levels[1:, :-1]) & (here == levels[:-1, 1:])).all(axis=2)
    return bool(2 * (flat & foreground).sum() > foreground.sum())
