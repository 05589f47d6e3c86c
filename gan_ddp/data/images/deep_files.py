"""A raw image opened with all the bits that it has."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from gan_ddp.data.images.decoding import RawImage, as_image, decode_whole, explaining_damage, open_header, open_upright
from gan_ddp.data.images.samples import DeepImage
from gan_ddp.data.limits import check_image

TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # A PNG's depth and colour type.

logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # libpng warns of harmless things.


def open_deep(raw: RawImage | DeepImage) -> RawImage | DeepImage:
    """Plain 8-bit images stay raw ones. A JPEG stays unopened, as the size that is wanted decides how it is decoded."""
    if isinstance(raw, DeepImage):
        return raw
    if isinstance(raw, np.ndarray):
        array = DeepImage(np.atleast_3d(raw), is_array=True)
        return raw if raw.dtype == np.uint8 and not array.has_bands else array
    if isinstance(raw, Image.Image):
        return as_deep(raw) if is_deep(raw) else raw
    if raw.startswith(TIFF):
        from gan_ddp.data.images.tiff import open_tiff

        return open_deep(open_tiff(raw))
    if raw.startswith(_PNG_HEADER) and raw[24:26] in _DEEP_COLOUR:
        return _open_png(raw)
    if raw.startswith((*_JPEG_2000, b"P6")) and (deep := _open_deep_colours(raw)) is not None:
        return deep
    return raw if raw.startswith(b"\xff\xd8") else open_deep(open_upright(raw, None))


def content_of(image: RawImage | DeepImage) -> bytes | np.ndarray:
    """What an opened image shares with its copies, whatever their names, tags and lossless formats."""
    if isinstance(image, bytes):  # A JPEG's pixels depend on the decoder, so its coded picture stands for them.
        start = 2
        while image[start : start + 1] == b"\xff" and image[start + 1 : start + 2] not in (b"\xda", b""):
            start += 2 + int.from_bytes(image[start + 2 : start + 4])
        return image[start:]
    deep = DeepImage(np.atleast_3d(image)) if isinstance(image, np.ndarray) else as_deep(image)
    is_opaque = deep.alpha is None or deep.alpha.min() == deep.alpha.max()
    return np.ascontiguousarray(deep.samples) if is_opaque else np.dstack([deep.samples, deep.alpha])  # type: ignore[list-item]


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def as_deep(raw: RawImage | DeepImage) -> DeepImage:
    if isinstance(raw, DeepImage):
        return raw
    image = as_image(raw)
    info = {key: image.info.get(key) for key in ("icc_profile", "dpi")}  # It is upright already.
    if image.mode == "CMYK":
        image = decode_whole(image)
        info["icc_profile"] = None
    if not is_deep(image):
        mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data
        return DeepImage.of_pixels(np.asarray(image if image.mode == mode else image.convert(mode)), info)
    samples = np.asarray(image).astype(np.uint16) if image.format == "PPM" and image.mode == "I" else np.asarray(image)
    deep = DeepImage.of_pixels(samples, info)
    return replace(deep, alpha=samples != image.info["transparency"]) if "transparency" in image.info else deep


def _open_png(data: bytes) -> DeepImage:
    """Pillow keeps only the high byte of 16-bit colours."""
    import imagecodecs

    with explaining_damage():
        header = open_header(data)
        check_image(header.width, header.height, 2 * len(header.getbands()))
        return DeepImage.of_pixels(imagecodecs.png_decode(data), header.info).upright()


def _open_deep_colours(data: bytes) -> DeepImage | None:
    """Likewise for PPM and JPEG 2000. None if Pillow loses nothing."""
    import imagecodecs

    with explaining_damage():
        if (header := open_header(data)).mode not in ("RGB", "RGBA"):
            return None
        check_image(header.width, header.height, 8)
        tile: Any = header.tile[0]
        if header.format != "PPM":
            samples = imagecodecs.jpeg2k_decode(data)
        elif tile.codec_name == "ppm" and (white := tile.args[-1]) > 255:
            samples = np.frombuffer(data, ">u2", 3 * header.width * header.height, tile.offset) * (65535 / white)
            samples = samples.round().astype(np.uint16).reshape(header.height, header.width, 3)
        else:
            return None
        return DeepImage.of_pixels(samples, header.info) if samples.itemsize > 1 else None
