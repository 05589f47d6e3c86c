"""One image, however it was saved, to upright bytes of one size."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from gan_ddp.config.schema import Resolution, sides, simplest, spelled
from gan_ddp.data.images import colour
from gan_ddp.data.limits import MAX_PIXELS, UnusableFile, check_image, too_many_pixels
from gan_ddp.errors import UserError, require_extra

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm", *HEIC_SUFFIXES),
)
# Content decides the format, whatever the name says. Pillow's other readers stay off: one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis")

SLIGHT_RESIZING = 1.25  # As from 28 pixels to 32.

RawImage = bytes | np.ndarray | Image.Image  # A file's content, an array with its channels last, or an open image.


@dataclass(frozen=True)
class ImageFormat:
    resolution: Resolution
    channels: int
    fit: Literal["crop", "pad"] = "crop"

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolution", simplest(self.resolution))  # A manifest gives a list.

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        """Channels come last, so that a batch is `channels_last` without a copy."""
        return *sides(self.resolution), self.channels


def decode(raw: RawImage, target: ImageFormat) -> np.ndarray:
    """Pixels in `target.stored_shape`."""
    shape = target.stored_shape
    if isinstance(raw, np.ndarray) and raw.size == np.prod(shape) and raw.shape[:2] == shape[:2]:
        return raw.reshape(shape)
    image = as_image(raw, max(shape[:2]))
    profile = image.info.get("icc_profile")
    image = fitted(colour.flatten(image), target)
    image = colour.to_srgb(image, profile).convert("L" if target.channels == 1 else "RGB")
    return np.asarray(_pad(image, target.resolution)).reshape(shape)


def decode_with_size(raw: RawImage, target: ImageFormat) -> tuple[np.ndarray, tuple[int, int]]:
    """As `decode`, with the height and width that it came from. Those of a much larger JPEG may be less."""
    if isinstance(raw, np.ndarray):
        return decode(raw, target), raw.shape[:2]
    image = as_image(raw, max(sides(target.resolution)))
    return decode(image, target), (image.height, image.width)


def note_enlarging(sizes: np.ndarray, resolution: Resolution, fit: str) -> list[str]:
    """A warning if many images, whose heights and widths are `sizes`, are clearly smaller than the resolution."""
    ratios = np.array(sides(resolution)) / sizes.reshape(-1, 2)
    factors = ratios.max(axis=1) if fit == "crop" else ratios.min(axis=1)
    if (count := int((factors > SLIGHT_RESIZING).sum())) * 10 <= len(factors):
        return []
    halvings = math.ceil(math.log2(np.quantile(factors, 0.9) / SLIGHT_RESIZING))
    fitting = [max(side >> max(halvings, 1), 1) for side in sides(resolution)]
    return [
        f"{count:,} of {len(factors):,} images are smaller than {spelled(resolution)} pixels, and are enlarged. That "
        f"takes longer, and teaches blur. data.resolution={spelled(fitting)} suits them."
    ]


def decode_whole(raw: RawImage) -> Image.Image:
    """As `decode`, but at full size, and in mode L or RGB as the image has it."""
    image = as_image(raw)
    image = colour.to_srgb(colour.flatten(image), image.info.get("icc_profile"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def as_image(raw: RawImage, resolution: int | None = None) -> Image.Image:
    """A file may come back smaller than it is, if `resolution` says that so little is needed."""
    if isinstance(raw, np.ndarray):
        return Image.fromarray(raw[..., 0] if raw.shape[2:] == (1,) else raw)
    return open_upright(raw, resolution) if isinstance(raw, bytes) else raw


def open_upright(data: bytes, resolution: int | None, page: int = 0) -> Image.Image:
    with explaining_damage():
        image = open_header(data)
        if page:
            image.seek(page)
        # JPEG decodes much faster at a fraction of its size. Twice the target leaves the filter enough to work on.
        if resolution is not None and image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * resolution, 2 * resolution))
        check_image(image.width, image.height, 1 if image.mode in ("1", "L") else 2 if "16" in image.mode else 4)
        colour.load_pixels(image, data)
    with suppress(Exception):  # Broken EXIF data does not spoil the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def open_header(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise UnusableFile("the file is empty")
    if data[4:12] in _HEIC_BRANDS:
        require_heic()
    image = Image.open(io.BytesIO(data), formats=_readable_formats())
    if image.width * image.height > MAX_PIXELS:
        raise too_many_pixels()
    return image


@contextmanager
def explaining_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise UnusableFile("it is not an image in a known format") from None
    except (MemoryError, UserError):
        raise
    except Exception as error:  # Decoders report damage with nearly every type of exception.
        raise UnusableFile(str(error).strip().rstrip(".") or "it is damaged") from error


def require_heic() -> None:
    if "HEIF" not in _readable_formats():
        require_extra("pillow_heif", "heic", "Reading HEIC images")


@cache
def _readable_formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit refuses the photos of 200-megapixel phones.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def fitted(image: Image.Image, target: ImageFormat, resample: int = Image.Resampling.BICUBIC) -> Image.Image:
    """The largest central part of the target's proportions or, for padding, the whole image, sized to fit it."""
    (width, height), (rows, columns) = image.size, sides(target.resolution)
    if target.fit == "crop":
        across = min(width, max(1, round(height * columns / rows)))
        down = min(height, max(1, round(width * rows / columns)))
        left, top = (width - across) // 2, (height - down) // 2
        size, is_whole = (columns, rows), (across, down) == image.size
        image = image if is_whole else image.crop((left, top, left + across, top + down))  # Any crop is a copy.
    else:
        scale = min(columns / width, rows / height)
        size = max(1, round(width * scale)), max(1, round(height * scale))
    return image.resize(size, resample, reducing_gap=3.0)


def _pad(image: Image.Image, resolution: Resolution) -> Image.Image:
    size = sides(resolution)[::-1]
    return image if image.size == size else ImageOps.pad(image, size, color="white")
