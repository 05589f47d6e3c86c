"""Image files at their full size, on one scale for all of them, as `apply` needs them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.data.images.decoding import as_image, decode_whole
from gan_ddp.data.images.scale import Ranges, Scale, stated
from gan_ddp.data.limits import UnusableFile, memory_for, read_file
from gan_ddp.errors import UserError

_KEY = "--value-range"


class Originals:
    """All files are looked at only if one needs a scale that was not given."""

    def __init__(self, paths: Sequence[Path], given: ValueRange | Ranges | None) -> None:
        self._paths, self._given, self._scale, self._is_settled = paths, given, Scale(given, _KEY), False

    def read(self, path: Path, channels: int) -> tuple[Image.Image, Image.Image | None]:
        """The upright colours, and the alpha if there is any."""
        with memory_for(path):
            image, alpha = self._in_bytes(path), None
        if image.has_transparency_data:
            profile, image = (
                image.info.get("icc_profile"),
                (image.convert("LA") if image.mode == "La" else image).convert("RGBA"),
            )
            image, alpha = Image.merge("RGB", image.split()[:3]), image.getchannel("A")
            image.info["icc_profile"] = profile
        return decode_whole(image).convert("L" if channels == 1 else "RGB"), alpha

    def _in_bytes(self, path: Path) -> Image.Image:
        content = read_file(path)
        if not self._is_settled:
            if (image := self._scale.measure(content, str(path))) is not None:
                return as_image(image)
            self._settle()
        return as_image(self._scale(content))

    def _settle(self) -> None:
        self._scale, self._is_settled = Scale(self._given, _KEY), True
        for path in self._paths:
            with suppress(OSError, UnusableFile, UserError):  # It is named in its turn.
                self._scale.measure(read_file(path), str(path))
        for note in self._scale.settle():
            console.warn(note)
        if self._scale.ranges:
            console.say(f"{stated(self._scale.ranges, _KEY)}.")
