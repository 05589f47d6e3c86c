"""Which values are black and white: one choice for a whole source, so that a dark image stays darker than the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from gan_ddp.config.schema import ValueRange
from gan_ddp.data.images.colour import deep_to_srgb
from gan_ddp.data.images.decoding import RawImage, as_image
from gan_ddp.data.images.deep_files import as_deep, open_deep
from gan_ddp.data.images.samples import REMARK, SHALLOW, DeepImage, Extent, Range
from gan_ddp.data.limits import UnusableFile

Ranges = Mapping[str, Range]  # By the kind of sample, such as uint16, or by that and the band, such as float/2.

_BYTES, _MOST_STATED = "uint8", 6
_FOURTEEN_BITS = (0, 16383)
_USUAL = [(0, 1), (-1, 1), (0, 255), (0, 1023), (0, 4095), _FOURTEEN_BITS, (0, 65535)]
_FAINT = 1 / 6  # Values that fill less of a range are hard to see on it.


class Scale:
    """`measure` each image, `settle`, and then call it on those that had to wait. Threads may measure together.

    All images must have that many `bands`. With 0, they are made pictures.
    """

    def __init__(self, given: ValueRange | Ranges | None = None, key: str = "data.value_range", bands: int = 0) -> None:
        self.ranges: dict[str, Range] = {}
        self.clips = False  # Whether any value lay outside its range.
        self._given, self._key, self.bands = given, key, bands  # Messages name the key.
        self._extents: dict[str, list[tuple[str, Extent]]] = defaultdict(list)
        self._remarks: dict[str, list[str]] = defaultdict(list)
        self._has_plain_images, self._exact = False, False

    def measure(self, raw: RawImage | DeepImage, name: str) -> RawImage | None:
        """The image in levels, or None if that depends on the other images."""
        image = self._opened(raw)
        if remark := getattr(image, "info", {}).get(REMARK):
            self._remarks[remark].append(name)
        if not isinstance(image, DeepImage):
            if not self._range(_BYTES) and (self._has_plain_images or not _is_faint(image)):
                self._has_plain_images = True
                return image
            image = as_deep(image)
        self._exact |= image.is_array
        for scale, extent in zip(image.scales, image.extents(), strict=True):
            self._extents[scale].append((name, extent))
        return self(image) if self.knows(image) else None

    def settle(self) -> list[str]:
        """Fix the ranges, and return warnings."""
        notes = [
            f"{len(names):,} image(s) {text}, such as '{min(names)}'." for text, names in sorted(self._remarks.items())
        ]
        found = {}
        for scale, measured in sorted(self._extents.items(), key=lambda entry: (len(entry[0]), entry[0])):
            if scale == _BYTES and self._has_plain_images:
                continue
            black, white = self._range(scale) or _choose(scale, [extent for _, extent in measured], self._exact)
            if scale != _BYTES or (black, white) != (0, 255):
                found[scale] = float(black), float(white)
            self.clips |= any(extent.lowest < black or extent.highest > white for _, extent in measured)
            notes += _misfits(measured, black, white, self._key)
        for scale, ends in sorted(found.items(), key=lambda entry: kind_of(entry[0])):  # Bands that agree are one.
            agree = all(other == ends for name, other in found.items() if kind_of(name) == kind_of(scale))
            self.ranges[kind_of(scale) if agree else scale] = ends
        if isinstance(self._given, tuple) and not self.ranges and not self._range(_BYTES):
            notes.append(f"{self._key} is not used: these images have 8 bits, and it reaches beyond 0..255.")
        self._extents.clear()
        return list(dict.fromkeys(notes))

    def __call__(self, raw: RawImage | DeepImage, clip: bool = True) -> RawImage:
        """The image in levels: a plain one as Pillow has it, and any other as an array, in sRGB."""
        image = self._opened(raw)
        if not isinstance(image, DeepImage) and not self._range(_BYTES):
            return image
        image = as_deep(image)
        levels, profile = image.in_levels(self.of(image), clip), image.info.get("icc_profile")
        if self.bands:
            return levels[..., : self.bands]
        if image.kind not in SHALLOW:
            return deep_to_srgb(levels, profile)
        (picture := as_image(levels)).info["icc_profile"] = profile
        return picture

    def of(self, image: DeepImage) -> list[Range]:
        """An image of a kind that has no range is taken as a set of its own."""
        known = [self._range(scale) or (scale == _BYTES and (0, 255)) for scale in image.scales]
        extents = [] if all(known) else image.extents()
        return [ends or _choose(image.kind, [extents[at]], image.is_array) for at, ends in enumerate(known)]

    def knows(self, image: DeepImage) -> bool:
        return all(map(self._range, image.scales))

    def identity(self) -> str:
        """What the pixels depend on beside the files' bytes. Nothing, for plain images."""
        return repr((self.ranges, sorted(self._remarks))) if self.ranges or self._remarks else ""

    def _opened(self, raw: RawImage | DeepImage) -> RawImage | DeepImage:
        image = open_deep(raw)
        if not self.bands:
            return image.as_picture() if isinstance(image, DeepImage) else image
        if (image := as_deep(image)).channels != self.bands:
            raise UnusableFile(f"it has {image.channels} channel(s), and the others have {self.bands}")
        return image

    def _range(self, scale: str) -> Range | None:
        by_name = {**(self._given if isinstance(self._given, Mapping) else {}), **self.ranges}
        if (found := by_name.get(scale) or by_name.get(kind_of(scale))) or not isinstance(self._given, tuple):
            return found
        black, white = self._given
        return (black, white) if scale != _BYTES or 0 <= black < white <= 255 else None


def kind_of(scale: str) -> str:
    return scale.partition("/")[0]


def are_deep(ranges: Ranges) -> bool:
    return any(scale not in SHALLOW for scale in ranges)


def as_ranges(stored: Mapping[str, Sequence[float]]) -> Ranges:
    return {kind: (black, white) for kind, (black, white) in stored.items()}


def stated(ranges: Ranges, key: str = "data.value_range") -> str:
    each = (
        f"{black:.6g} is black and {white:.6g} is white in "
        + (f"band {scale.partition('/')[2]}" if "/" in scale else f"{scale} samples")
        for scale, (black, white) in islice(ranges.items(), _MOST_STATED)
    )
    return f"{'; '.join(each)}{'; ...' * (len(ranges) > _MOST_STATED)} ({key} sets that)"


def _is_faint(image: RawImage) -> bool:
    if isinstance(image, Image.Image):
        is_opaque = image.mode in ("L", "RGB") and not image.has_transparency_data
        return is_opaque and np.max(image.getextrema()) < _FAINT * 255
    return isinstance(image, np.ndarray) and np.atleast_3d(image).shape[2] % 2 == 1 and image.max() < _FAINT * 255


def _choose(scale: str, extents: Sequence[Extent], exact: bool) -> Range:
    """The narrowest usual range that holds the values or, if they would be faint on it, their own."""
    lowest, highest = min(each.lowest for each in extents), max(each.highest for each in extents)
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    # Blank images say little about their scale.
    has_detail = any(each.highest - each.lowest > abs(each.highest) / 1000 for each in extents)
    if scale == _BYTES:
        return (0, 1) if has_detail and highest == 1 else (0, 255)
    if 0 < high - low < _FAINT * (highest - lowest):
        lowest, highest = low, high
    is_resampled = kind_of(scale) == "float" and not exact  # That overshoots a little.
    slack = 0.05 * (highest - lowest) * is_resampled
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
