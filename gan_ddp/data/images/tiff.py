"""TIFF files: plain 8-bit ones through Pillow, and all others through tifffile."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from gan_ddp.data.images.decoding import explaining_damage, open_upright
from gan_ddp.data.images.samples import REMARK, DeepImage
from gan_ddp.data.limits import UnusableFile, check_image

# Colours that no scale of ours applies to, by Pillow's mode.
_ENCODED: dict[int, str] = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
_COLOUR_SAMPLES: dict[int, int] = {
    PHOTOMETRIC.RGB: 3,
    **{key: Image.getmodebands(mode) for key, mode in _ENCODED.items()},
}
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MOST_BANDS = 32

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its complaints do not say which file they are about.


def open_tiff(data: bytes) -> Image.Image | DeepImage:
    try:
        with explaining_damage():
            file = tifffile.TiffFile(io.BytesIO(data), is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
            page = file.pages.first
    except UnusableFile:
        return open_upright(data, None)
    with file, explaining_damage():
        following = _second_page(file)
        if page.is_reduced and following is not None and following.size > page.size:  # A thumbnail comes first.
            return _read_page(following)
        if following is not None and (bands := _rows_as_pages(file)) is not None:
            return _from_bands(bands, page)
        image = _through_pillow(data, page) or _read_page(page)
        if page.imagedepth > 1 or (following is not None and following.shape == page.shape):
            image.info.setdefault(REMARK, "have several pages, of which the first is used")
        return image


def tiff_pages(data: bytes) -> Iterator[tuple[Image.Image | DeepImage, dict[str, int]]]:
    """Each page and each slice of a volume, less the thumbnails. Nothing for a file that `open_tiff` reads whole."""
    with explaining_damage(), tifffile.TiffFile(io.BytesIO(data), is_ome=False, is_lsm=False) as file:
        pages = [(at, page) for at, each in enumerate(file.pages) if not (page := each.aspage()).is_reduced]
        if (count := sum(page.imagedepth for _, page in pages)) > 1 and _rows_as_pages(file) is None:
            for number, page in pages:
                plain = _through_pillow(data, page, number) if page.imagedepth == 1 else None
                yield from ((plain or _read_page(page, depth), {"pages": count}) for depth in range(page.imagedepth))


def _second_page(file: tifffile.TiffFile) -> Any:
    """Counting them all would walk through the file."""
    with suppress(Exception):
        return file.pages[1]
    return None


def _rows_as_pages(file: tifffile.TiffFile) -> np.ndarray | None:
    """Unless it is told otherwise, tifffile writes an array of H x W x 5 as H pages, each 5 pixels wide."""
    page = file.pages.first
    if page.is_shaped and page.ndim == 2 and page.imagewidth <= _MOST_BANDS:
        shape = file.series[0].shape
        if len(shape) == 3 and shape[2] < min(shape[:2]):
            check_image(shape[1], shape[0], shape[2] * _sample_bytes(page))
            return file.series[0].asarray(maxworkers=1)
    return None


def _through_pillow(data: bytes, page: tifffile.TiffPage, number: int = 0) -> Image.Image | None:
    """Pillow knows more of the old kinds of compression and colour, but takes any further band for alpha."""
    samples = _COLOUR_SAMPLES.get(page.photometric, 1) + any(extra in _ALPHA for extra in page.extrasamples[:1])
    is_plain = page.samplesperpixel == samples or page.compression == tifffile.COMPRESSION.OJPEG
    if is_plain and page.sampleformat == tifffile.SAMPLEFORMAT.UINT and np.max(page.bitspersample) <= 8:
        _check_size(page)
        with suppress(UnusableFile):
            return open_upright(data, None, number)
    return None


def _read_page(page: tifffile.TiffPage, depth: int = 0) -> Image.Image | DeepImage:
    _check_size(page)
    if page.dtype is None or page.dtype.kind not in "buif":
        kind = getattr(page.sampleformat, "name", page.sampleformat)
        raise UnusableFile(f"its {page.bitspersample}-bit samples of the kind {kind} are not brightnesses".lower())
    if not page.size or not page.dataoffsets or max(page.dataoffsets) >= page.parent.filehandle.size:
        raise UnusableFile("it is cut short, or holds no pixels")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, depth]  # Plane, row, column, sample.
    return _from_bands(planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0), page)


def _check_size(page: tifffile.TiffPage) -> None:
    pixel_bytes = page.samplesperpixel * page.imagedepth * _sample_bytes(page)
    check_image(page.imagewidth, page.imagelength, pixel_bytes)
    if page.is_tiled:
        check_image(
            page.tilewidth,
            page.tilelength,
            math.prod(page.chunks) // (page.tilewidth * page.tilelength) * _sample_bytes(page),
        )


def _sample_bytes(page: tifffile.TiffPage) -> int:
    return 1 if page.dtype is None else page.dtype.itemsize


def _from_bands(bands: np.ndarray, page: tifffile.TiffPage) -> Image.Image | DeepImage:
    count, exif = bands.shape[2], Image.Exif()
    exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    info: dict[Any, Any] = {"icc_profile": page.iccprofile, "exif": exif.tobytes()}
    if "XResolution" in page.tags and page.resolutionunit != tifffile.RESUNIT.NONE:
        info["dpi"] = page.get_resolution("inch")
    if (image := _encoded_colours(bands, page)) is not None:
        image.info = info
        return ImageOps.exif_transpose(image)
    extras = enumerate(page.extrasamples, count - len(page.extrasamples))
    alpha, extra = next(((place, extra) for place, extra in extras if extra in _ALPHA and place > 0), (None, None))
    return DeepImage(
        bands if alpha is None else np.delete(bands, alpha, axis=2),
        None if alpha is None else bands[..., alpha],
        info,
        bits=page.bitspersample if isinstance(page.bitspersample, int) else None,
        no_data=page.nodata if "GDAL_NODATA" in page.tags else None,
        white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags,
        is_premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
    ).upright()


def _encoded_colours(bands: np.ndarray, page: tifffile.TiffPage) -> Image.Image | None:
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # Some writers use only the low byte.
        return Image.fromarray(palette.astype(np.uint8).take(bands[..., 0], axis=0, mode="clip"))
    mode = _ENCODED.get(page.photometric)
    is_decoded = mode == "YCbCr" and "JPEG" in getattr(page.compression, "name", "")  # JPEG's decoder gives RGB.
    if mode is None or is_decoded or bands.shape[2] < (count := _COLOUR_SAMPLES[page.photometric]):
        return None
    colours = bands[..., :count]
    colours = colours.clip(0, 1) * 255 if bands.dtype.kind == "f" else colours >> max(page.bitspersample - 8, 0)
    return Image.frombytes(mode, bands.shape[1::-1], colours.astype(np.uint8).tobytes())
