"""Arrays of levels, H x W x C. Unless they hold bands, the last of two or four channels is alpha."""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from gan_ddp.config.schema import sides
from gan_ddp.data.images.decoding import ImageFormat, RawImage, as_image, decode_whole, fitted
from gan_ddp.data.images.samples import Range, in_units
from gan_ddp.errors import UserError

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def has_alpha(levels: np.ndarray) -> bool:
    return levels.shape[-1] in (2, 4)


def require_channels(wanted: int, bands: int, can_convert: bool = True) -> None:
    """Of data that does not have just so many bands."""
    if wanted not in ((1, 3) * can_convert if bands else (1, 2, 3, 4)):
        found = f"has {bands} band(s)" if bands else "is pictures, which have at most 4"
        raise UserError(f"{wanted} channels are asked for, but the data {found}. Set data.channels=null.")


def on_white(raw: RawImage) -> np.ndarray:
    """The colours that a viewer shows on a white page, and then the alpha if any pixel lets the page through."""
    if isinstance(raw, np.ndarray) and raw.dtype != np.uint8:
        if not has_alpha(raw):
            return raw
        colours, alpha = raw[..., :-1], raw[..., -1:]
        colours = 255 + (colours - 255) * (alpha / 255)
    else:
        colours = np.atleast_3d(np.asarray(decode_whole(image := as_image(raw))))
        if not image.has_transparency_data:
            return colours
        alpha = np.asarray((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))[..., -1:]
    return colours if alpha.min() == 255 else np.concatenate([colours, alpha], axis=-1)


def off_white(levels: np.ndarray) -> np.ndarray:
    """The inverse of `on_white`, in floats."""
    colours, alpha = levels[..., :-1].astype(np.float32), levels[..., -1:].clip(0, 255)
    return np.concatenate([(255 + (colours - 255) * 255 / np.maximum(alpha, 1e-3)).clip(0, 255), alpha], axis=-1)


def cut_out_in_units(levels: np.ndarray, ranges: list[Range], alpha: Range, dtype: np.dtype) -> np.ndarray:
    """As a file stores a picture on white with its alpha."""
    levels = off_white(levels)
    return np.dstack([in_units(levels[..., :-1], ranges, dtype), in_units(levels[..., -1], [alpha], dtype)])


def with_channels(levels: np.ndarray, channels: int) -> np.ndarray:
    """Of a picture on white: grey or colours, with or without alpha."""
    if levels.shape[-1] == channels:
        return levels
    colours = levels[..., :-1] if has_alpha(levels) else levels
    if channels > 2:
        colours = np.broadcast_to(colours, (*colours.shape[:-1], 3))
    elif colours.shape[-1] == 3:
        grey = np.asarray(as_image(colours).convert("L")) if colours.dtype == np.uint8 else colours @ LUMA
        colours = grey[..., None]
    if channels % 2:
        return colours
    alpha = levels[..., -1:] if has_alpha(levels) else np.full_like(levels[..., :1], 255)
    return np.concatenate([colours, alpha], axis=-1)


def to_size(levels: np.ndarray, target: ImageFormat, blend: bool) -> np.ndarray:
    """Cropped or padded, and resized. Without `blend`, each pixel is the nearest of the image's own."""
    if levels.shape[:2] == (size := sides(target.resolution)):
        return levels

    def fit(image: Image.Image) -> Image.Image:
        image = fitted(image, target, _filter(blend))
        return ImageOps.pad(image, size[::-1], color=255 if image.mode == "F" else "white")

    return by_plane(levels, fit).clip(0, 255)


def resized(levels: np.ndarray, size: tuple[int, ...], blend: bool = True) -> np.ndarray:
    if levels.shape[:2] == size:
        return levels
    resize = partial(Image.Image.resize, size=(size[1], size[0]), resample=_filter(blend), reducing_gap=3.0)
    return by_plane(levels, resize).clip(min(levels.min(), 0), max(levels.max(), 255))


def covering(levels: np.ndarray, size: tuple[int, ...], blend: bool = True, inside: bool = False) -> np.ndarray:
    """In its own proportions, just so large that it covers that height and width, or that it fits `inside` them."""
    factor = (min if inside else max)(np.divide(size, levels.shape[:2]))
    return resized(levels, tuple(max(round(side * factor), 1) for side in levels.shape[:2]), blend)


def thumbnail(levels: np.ndarray) -> Image.Image:
    """Its first channels in 8 bits."""
    return as_image(levels[..., : 3 if levels.shape[-1] > 2 else 1].astype(np.uint8, copy=False))


def _filter(blend: bool) -> Image.Resampling:
    return Image.Resampling.BICUBIC if blend else Image.Resampling.NEAREST


def by_plane(levels: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """Pillow holds several channels only as colours in 8 bits."""
    planes = [levels] if levels.dtype == np.uint8 and levels.shape[2] == 3 else np.moveaxis(levels, 2, 0)
    return np.dstack([np.asarray(change(Image.fromarray(plane))) for plane in planes])
