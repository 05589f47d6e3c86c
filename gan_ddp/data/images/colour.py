"""Every colour mode and bit depth to the 8-bit colours that a viewer would show on a white page."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFile

_TIFF_BITS_PER_SAMPLE = 258
_PNG_GREY_STEP = {"L;2": 85, "L;4": 17}


def load_pixels(image: ImageFile.ImageFile, data: bytes) -> None:
    """Decode an opened file, and repair the transparent colour of PNGs whose depth is not 8 bits."""
    depth = image.tile[0].args if image.format == "PNG" and "transparency" in image.info else None
    image.load()
    if depth in _PNG_GREY_STEP and image.info["transparency"] * _PNG_GREY_STEP[depth] <= 255:
        image.info["transparency"] *= _PNG_GREY_STEP[depth]
    elif depth == "RGB;16B":
        # Pillow keeps each sample's high byte. Reading the file as little-endian gives the low one.
        low = Image.open(io.BytesIO(data))
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        samples = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)
        image.putalpha(Image.fromarray((samples != image.info.pop("transparency")).any(axis=2)))


def flatten(image: Image.Image) -> Image.Image:
    """An opaque image in mode L, RGB or CMYK."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey_to_bytes(image)
    if image.has_transparency_data:
        layer = image.convert("LA") if image.mode == "La" else image
        layer = layer if layer.mode == "RGBA" else layer.convert("RGBA")  # Even to the same mode, it would copy.
        page = Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if image.mode == "1" else "RGB")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply an embedded colour profile, such as a phone's Display P3 or a printer's CMYK."""
    transform = _srgb_transform(profile, image.mode) if profile and image.mode != "L" else None
    return image if transform is None else transform.apply(image)


def deep_to_srgb(levels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Likewise for floats, which Pillow would round to 8 bits."""
    if profile and levels.shape[-1] >= 3 and _srgb_transform(profile, "RGB") is not None:
        import imagecodecs

        srgb, colours = imagecodecs.cms_profile("srgb"), (levels[..., :3].clip(0, 255) * 257).round().astype(np.uint16)
        levels[..., :3] = imagecodecs.cms_transform(colours, profile, srgb, colorspace="rgb", outcolorspace="rgb") / 257
    return levels


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # The decoding threads share a transform, and its one-pixel cache is not safe to share.
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, TypeError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return None


def _deep_grey_to_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns most 16-bit images white."""
    samples = np.asarray(image)
    black, white = _black_and_white(image, samples)
    grey = to_bytes(samples, black, white)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _black_and_white(image: Image.Image, samples: np.ndarray) -> tuple[float, float]:
    """For a user's own image that has met no `Scale`."""
    if image.mode.startswith("I;16"):
        return 0, 2 ** getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0] - 1
    if image.format == "PPM" and image.mode == "I":
        return 0, 65535
    lowest, highest = float(np.nanmin(samples)), float(np.nanmax(samples))
    return usual_range(lowest, highest, image.mode == "F") or (lowest, max(highest, lowest + 1))


def usual_range(lowest: float, highest: float, is_float: bool) -> tuple[float, float] | None:
    """The narrowest conventional black and white around some values. Resampled floats may overshoot a little."""
    ranges = [(0, 1), (-1, 1), (0, 255), (0, 65535)] if is_float else [(0, 255), (0, 65535)]
    for black, white in ranges:
        slack = 0.05 * (white - black) * is_float
        if black - slack <= lowest and highest <= white + slack and (white <= 255 or highest > 255):
            return None if white > 1 and highest < 16 and lowest < 0 else (black, white)  # Standardised values.
    return None


def to_bytes(samples: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (samples.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
