"""Which values are black and white: one choice for a whole source, so that a dark image stays darker than the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from gan_ddp.config.schema import ValueRange
from gan_ddp.data.images.decoding import RawImage
from gan_ddp.data.images.deep_files import as_deep, open_deep
from gan_ddp.data.images.samples import REMARK, DeepImage, Extent, Range
from gan_ddp.errors import UserError

Ranges = Mapping[str, Range]  # By the kind of sample, such as uint16.

_BYTES = "uint8"
_FOURTEEN_BITS = (0, 16383)
_USUAL = [(0, 1), (-1, 1), (0, 255), (0, 1023), (0, 4095), _FOURTEEN_BITS, (0, 65535)]
_FAINT = 1 / 6  # Values that fill less of a range are hard to see on it.


class Scale:
    """`measure` each image, `settle`, and then call it on those that had to wait. Threads may measure together."""

    def __init__(self, given: ValueRange | Ranges | None = None, key: str = "data.value_range") -> None:
        self.ranges: dict[str, Range] = {}
        self._given, self._key = given, key  # Messages name the key.
        self._extents: dict[str, list[tuple[str, Extent]]] = defaultdict(list)
        self._remarks: dict[str, list[str]] = defaultdict(list)
        self._has_plain_images = False

    def measure(self, raw: RawImage, name: str) -> RawImage | None:
        """The image in 8 bits, or None if that depends on the other images."""
        image = open_deep(raw)
        if remark := getattr(image, "info", {}).get(REMARK):
            self._remarks[remark].append(name)
        if not isinstance(image, DeepImage):
            if not self._range(_BYTES) and (self._has_plain_images or not _is_faint(image)):
                self._has_plain_images = True
                return image
            image = as_deep(image)
        self._extents[image.kind].append((name, image.extent()))
        return image.in_bytes(*known) if (known := self._range(image.kind)) else None

    def settle(self) -> list[str]:
        """Fix the ranges, and return warnings."""
        notes = [
            f"{len(names):,} image(s) {text}, such as '{min(names)}'." for text, names in sorted(self._remarks.items())
        ]
        for kind, measured in sorted(self._extents.items()):
            if kind == _BYTES and self._has_plain_images:
                continue
            ends = self._range(kind) or _choose(kind, [extent for _, extent in measured], self._key)
            if kind != _BYTES or ends != (0, 255):
                self.ranges[kind] = float(ends[0]), float(ends[1])
            notes += _misfits(measured, *ends, self._key)
        if isinstance(self._given, tuple) and not self.ranges and not self._range(_BYTES):
            notes.append(f"{self._key} is not used: these images have 8 bits, and it reaches beyond 0..255.")
        self._extents.clear()
        return notes

    def __call__(self, raw: RawImage) -> RawImage:
        """The image in 8 bits. One of a kind that has no range is taken as a set of its own."""
        image = open_deep(raw)
        if not isinstance(image, DeepImage):
            return as_deep(image).in_bytes(*ends) if (ends := self._range(_BYTES)) else image
        ends = self._range(image.kind) or (
            (0, 255) if image.kind == _BYTES else _choose(image.kind, [image.extent()], self._key)
        )
        return image.in_bytes(*ends)

    def identity(self) -> str:
        """What the pixels depend on beside the files' bytes. Nothing, for plain images."""
        return repr((self.ranges, sorted(self._remarks))) if self.ranges or self._remarks else ""

    def _range(self, kind: str) -> Range | None:
        if kind in self.ranges or self._given is None:
            return self.ranges.get(kind)
        if isinstance(self._given, Mapping):
            return self._given.get(kind)
        black, white = self._given
        return (black, white) if kind != _BYTES or 0 <= black < white <= 255 else None


def as_ranges(stored: Mapping[str, Sequence[float]]) -> Ranges:
    return {kind: (black, white) for kind, (black, white) in stored.items()}


def stated(ranges: Ranges, key: str = "data.value_range") -> str:
    each = (
        f"{black:.6g} is black and {white:.6g} is white in {kind} samples" for kind, (black, white) in ranges.items()
    )
    return f"{'; '.join(each)} ({key} sets that)"


def _is_faint(image: RawImage) -> bool:
    if isinstance(image, Image.Image):
        is_opaque = image.mode in ("L", "RGB") and not image.has_transparency_data
        return is_opaque and np.max(image.getextrema()) < _FAINT * 255
    return isinstance(image, np.ndarray) and np.atleast_3d(image).shape[2] % 2 == 1 and image.max() < _FAINT * 255


def _choose(kind: str, extents: Sequence[Extent], key: str) -> Range:
    """The narrowest usual range that holds the values or, if they would be faint on it, their own."""
    lowest, highest = min(each.lowest for each in extents), max(each.highest for each in extents)
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    # Blank images say little about their scale.
    has_detail = any(each.highest - each.lowest > abs(each.highest) / 1000 for each in extents)
    if kind == _BYTES:
        return (0, 1) if has_detail and highest == 1 else (0, 255)
    if 0 < high - low < _FAINT * (highest - lowest):
        lowest, highest = low, high
    if kind == "float" and -16 < lowest < -1.1 and 0 < highest < 16 and any(each.is_colour for each in extents):
        raise UserError(
            f"The images' values run from {lowest:g} to {highest:g}, as if each colour were standardised. "
            f"Undo that, or set {key} to the values of black and white, such as [-2.5,2.5]."
        )
    slack = 0.05 * (highest - lowest) * (kind == "float")  # Resampling overshoots a little.
    for black, white in _USUAL:
        if black - slack <= lowest and highest <= white + slack and (has_detail or (black, white) != _FOURTEEN_BITS):
            is_faint = has_detail and highest - lowest < _FAINT * (white - black)
            return (lowest, highest) if is_faint else (black, white)
    return (lowest, highest) if lowest < highest else (min(lowest, 0), max(highest, 0))


def _misfits(measured: Sequence[tuple[str, Extent]], black: float, white: float, key: str) -> list[str]:
    """Warn if many images would be nearly black, or mostly outside the range."""
    detailed = [(name, extent) for name, extent in measured if extent.low < extent.high]
    room = _FAINT * (white - black)
    verdicts = {
        "come out nearly black": [each for each in detailed if each[1].high < black + room],
        "are clipped": [each for each in detailed if each[1].high > white + room or each[1].low < black - room],
    }
    return [
        f"{len(found):,} of {len(measured):,} image(s) {verdict} on the scale from {black:.6g} to {white:.6g}, such as "
        f"'{min(found)[0]}'. Their values run from {min(each.lowest for _, each in found):.6g} to "
        f"{max(each.highest for _, each in found):.6g}. {key} sets another scale, from black to white."
        for verdict, found in verdicts.items()
        if 4 * len(found) >= len(measured)
    ]
