"""The scale of a user's own items. Reading them all could take hours, so it is found from a few."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.data.images.deep_files import is_deep
from gan_ddp.data.images.scale import Ranges, Scale
from gan_ddp.data.limits import UnusableFile


class Levels(NamedTuple):
    """Those of a deep image, which are not to be taken for the user's floats."""

    values: np.ndarray


class ItemScale:
    """Brings PIL images to levels and, if a range is given, floats to -1..1. All else passes untouched."""

    def __init__(
        self, given: ValueRange | None, first: Any, is_float: bool, examples: Iterable[tuple[int, Any]]
    ) -> None:
        self.ranges: Ranges = {}
        self._scale, self._floats = None, None
        if is_float:
            self._floats = given.get("float") if isinstance(given, dict) else given
            self.ranges = {"float": self._floats} if self._floats else {}
        elif isinstance(first, Image.Image) and (given or is_deep(first)):
            self._scale = Scale(given)
            for index, image in examples:
                with suppress(UnusableFile):
                    self._scale.measure(image, f"item {index}")
            for note in self._scale.settle():
                console.warn(note)
            self.ranges = self._scale.ranges

    def __call__(self, value: Any) -> Any:
        if self._floats is not None:
            black, white = self._floats
            return (value - black) * (2 / (white - black)) - 1
        if self._scale is not None and isinstance(value, Image.Image):
            levels = self._scale(ImageOps.exif_transpose(value))
            return Levels(levels) if isinstance(levels, np.ndarray) else levels
        return value
