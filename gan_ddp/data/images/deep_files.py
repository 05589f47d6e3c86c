"""A raw image opened with all the bits that it has."""

import logging
from dataclasses import replace

import numpy as np
from PIL import Image

from gan_ddp.data.images.decoding import RawImage, as_image, explaining_damage, open_header, open_upright
from gan_ddp.data.images.samples import DeepImage
from gan_ddp.data.limits import check_image

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # A PNG's depth and colour type.

logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # libpng warns of harmless things.


def open_deep(raw: RawImage) -> RawImage | DeepImage:
    """Plain 8-bit images stay raw ones. A JPEG stays unopened, as the size that is wanted decides how it is decoded."""
    if isinstance(raw, np.ndarray):
        return raw if raw.dtype == np.uint8 else DeepImage.of_array(raw, {})
    if isinstance(raw, Image.Image):
        return as_deep(raw) if is_deep(raw) else raw
    if raw.startswith(_TIFF):
        from gan_ddp.data.images.tiff import open_tiff

        image = open_tiff(raw)
        return image if isinstance(image, DeepImage) else open_deep(image)
    if raw.startswith(_PNG_HEADER) and raw[24:26] in _DEEP_COLOUR:
        return _open_png(raw)
    return raw if raw.startswith(b"\xff\xd8") else open_deep(open_upright(raw, None))


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def as_deep(raw: RawImage) -> DeepImage:
    image = as_image(raw)
    info = {"icc_profile": image.info.get("icc_profile")}  # It is upright already.
    if not is_deep(image):
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        return DeepImage.of_array(np.asarray(image if image.mode == mode else image.convert(mode)), info)
    samples = np.asarray(image).astype(np.uint16) if image.format == "PPM" and image.mode == "I" else np.asarray(image)
    deep = DeepImage.of_array(samples, info)
    return replace(deep, alpha=samples != image.info["transparency"]) if "transparency" in image.info else deep


def _open_png(data: bytes) -> DeepImage:
    """Pillow keeps only the high byte of 16-bit colours."""
    import imagecodecs

    with explaining_damage():
        header = open_header(data)
        check_image(header.width, header.height, 2 * len(header.getbands()))
        return DeepImage.of_array(imagecodecs.png_decode(data), header.info)
