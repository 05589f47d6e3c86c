"""Image files whole: all their pages or frames, with the depth, alpha, profile and dots per inch that they have."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin

from gan_ddp.data.images.axes import NPY, channels_last, guess_axes, in_axes, read_array
from gan_ddp.data.images.decoding import as_image, explaining_damage, open_header
from gan_ddp.data.images.deep_files import TIFF, as_deep, open_deep
from gan_ddp.data.images.samples import DeepImage

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_END_OF_PNG_HEADER = 33
_LARGEST_PLAIN_TIFF = 2**31


def read_pages(content: bytes, axes: str | None = None) -> Iterator[DeepImage]:
    """Upright. `info` has the number of "pages" if there are several, a frame's "duration", and an array's "axes"."""
    if content.startswith(NPY):
        yield from _array_pages(read_array(content), axes)
        return
    from gan_ddp.data.images.tiff import tiff_pages

    is_tiff = content.startswith(TIFF)
    several = tiff_pages(content) if is_tiff else _frames(content)
    for image, info in chain([next(several, None) or (open_deep(content), {})], several):
        yield replace(page := as_deep(image), info=page.info | info | {"is_tiff": is_tiff})


def _array_pages(values: np.ndarray, axes: str | None) -> Iterator[DeepImage]:
    """`axes` are those of a sample in training. One more makes a stack, unless it is just a single channel."""
    is_stack = values.ndim == len(axes or "CHW") + 1 and ("C" in (axes or "C") or 1 not in values.shape)
    stack = values if is_stack else values[None]
    axes = axes if axes and len(axes) == stack.ndim - 1 else guess_axes(stack.shape[1:])
    info = {"axes": axes, "pages": len(stack) * is_stack}
    return (DeepImage(each, info=info, is_array=True) for each in channels_last(stack, axes))


def _frames(content: bytes) -> Iterator[tuple[Image.Image, dict[str, Any]]]:
    """Nothing for a still."""
    with explaining_damage():
        image = open_header(content)
        if image.format in _ANIMATED and (count := getattr(image, "n_frames", 1)) > 1:
            loop = image.info.get("loop", int(image.format == "GIF"))
            loop += image.format == "GIF" and image.info.get("loop", 0) > 0  # It counts repeats, and the others plays.
            poster = bool(image.info.get("default_image"))  # A still for viewers that do not animate.
            for frame in islice(ImageSequence.Iterator(image), poster, None):
                upright = ImageOps.exif_transpose(frame)
                yield upright, {"pages": count - poster, "duration": frame.info.get("duration", 100), "loop": loop}


def suffix_for(page: DeepImage) -> str:
    """The format that holds a file which begins with that page."""
    info, dtype = page.info, page.samples.dtype
    if info.get("axes"):
        return ".npy"
    is_single = not info.get("pages")
    fits_png = (is_single or "duration" in info) if dtype.itemsize == 1 else is_single and not info.get("is_tiff")
    return ".png" if fits_png and page.channels in (1, 3) and dtype.name in ("bool", "uint8", "uint16") else ".tif"


def write_pages(pages: Iterable[DeepImage], file: BinaryIO) -> None:
    """In the format that `suffix_for` names. Only an animation is gathered in memory."""
    first = next(rest := iter(pages))
    {".npy": _write_array, ".png": _write_png, ".tif": _write_tiff}[suffix_for(first)](first, rest, file)


def joined(page: DeepImage) -> np.ndarray:
    samples = page.samples.astype(np.uint8) * 255 if page.samples.dtype == bool else page.samples
    return samples if page.alpha is None else np.dstack([samples, page.alpha])


def _write_array(first: DeepImage, rest: Iterator[DeepImage], file: BinaryIO) -> None:
    rows = (in_axes(page.samples, first.info["axes"]) for page in chain([first], rest))
    write_rows(rows, first.info.get("pages") or None, file)


def write_rows(rows: Iterator[np.ndarray], count: int | None, file: BinaryIO) -> None:
    """As one `.npy`, of which only a row is in memory at a time. Without a `count`, the only row is the array."""
    first = next(rows)
    shape = first.shape if count is None else (count, *first.shape)
    np.lib.format.write_array_header_1_0(file, {"descr": first.dtype.str, "fortran_order": False, "shape": shape})
    file.writelines(row.tobytes() for row in chain([first], rows))


def _write_png(first: DeepImage, rest: Iterator[DeepImage], file: BinaryIO) -> None:
    tags = {key: value for key in ("icc_profile", "dpi") if (value := first.info.get(key))}
    if first.samples.itemsize > 1:
        _write_deep_png(joined(first), file, **tags)
    elif "duration" in first.info:
        pages = [first, *rest]
        frames = [as_image(joined(page)) for page in pages]
        mode = "RGBA" if any(frame.has_transparency_data for frame in frames) else max(frame.mode for frame in frames)
        image, *others = (frame.convert(mode) for frame in frames)
        timing = {"duration": [page.info["duration"] for page in pages], "loop": first.info["loop"]}
        image.save(file, "PNG", save_all=True, append_images=others, **timing, **tags)
    else:
        as_image(joined(first)).save(file, "PNG", **tags)


def _write_deep_png(samples: np.ndarray, file: BinaryIO, icc_profile: bytes = b"", dpi: Any = None) -> None:
    """Pillow writes no 16-bit colours, and imagecodecs no tags."""
    import imagecodecs

    content = io.BytesIO(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    file.write(content.read(_END_OF_PNG_HEADER))
    if icc_profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC Profile\0\0", zlib.compress(icc_profile))
    if dpi:
        PngImagePlugin.putchunk(file, b"pHYs", struct.pack(">IIB", *(round(each / 0.0254) for each in dpi), 1))
    file.write(content.read())


def _write_tiff(first: DeepImage, rest: Iterator[DeepImage], file: BinaryIO) -> None:
    import tifffile

    is_large = first.samples.nbytes * (first.info.get("pages") or 1) > _LARGEST_PLAIN_TIFF
    with tifffile.TiffWriter(file, bigtiff=is_large) as writer:
        for page in chain([first], rest):
            samples, colours, dpi = joined(page), 3 if page.channels == 3 else 1, page.info.get("dpi")
            extras = ["unspecified"] * (page.channels - colours) + ["unassalpha"] * (page.alpha is not None)
            writer.write(
                samples if samples.shape[2] > 1 else samples[..., 0],
                photometric="rgb" if colours == 3 else "minisblack",
                planarconfig="contig" if samples.shape[2] > 1 else None,
                extrasamples=extras or None,
                compression="zlib",
                iccprofile=page.info.get("icc_profile"),
                resolution=dpi or None,
                resolutionunit="inch" if dpi else None,
                extratags=[] if page.no_data is None else [("GDAL_NODATA", "s", 0, f"{page.no_data:.17g}", True)],
                metadata=None,
            )
