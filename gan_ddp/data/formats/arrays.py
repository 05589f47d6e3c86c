"""Images stacked in one array: `.npy` and `.npz` files."""

import mmap
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gan_ddp.data import colour
from gan_ddp.data.decoding import RawImage, UnusableImage
from gan_ddp.data.formats.containers import READ_ERRORS
from gan_ddp.data.source import Labels, Source
from gan_ddp.errors import UserError, suggest

_IMAGE_KEYS = ("images", "x_train", "train_images", "x", "data", "imgs", "arr_0")
_LABEL_KEYS = ("labels", "y_train", "train_labels", "y", "label", "targets", "arr_1")


class ImageArray(Source):
    def __init__(self, images: np.ndarray, title: str, labels: Labels | None = None) -> None:
        self._images = _channels_last(images, title)
        self._range = _value_range(images, title)
        self.channels = 1 if self._images.shape[3] <= 2 else 3
        self.labels = labels or Labels()
        if self.labels.class_names and len(self.labels.indices) != len(images):
            raise UserError(
                f"'{title}' has {len(images):,} images but {len(self.labels.indices):,} labels. "
                "Give one label an image, or set data.args.labels=false."
            )

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> RawImage:
        image = _copy_of(self._images[index])
        return image if image.dtype == np.uint8 else colour.to_bytes(image, *self._range)


def _copy_of(view: np.ndarray) -> np.ndarray:
    """Touching the map of a file that has been cut short would kill the process."""
    owner: object = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(view, np.memmap) and isinstance(owner, mmap.mmap):
        start = view.offset - view.offset % mmap.ALLOCATIONGRANULARITY
        if owner.size() < start + len(owner):
            raise UnusableImage(f"'{view.filename}' is cut short")
    return np.array(view)


def _channels_last(images: np.ndarray, title: str) -> np.ndarray:
    if images.size and images.dtype.kind in "buif":
        if images.ndim == 3 and images.shape[2] > 4:
            return images[..., None]
        if images.ndim == 4 and images.shape[3] <= 4:
            return images
        if images.ndim == 4 and images.shape[1] <= 4:
            return images.transpose(0, 2, 3, 1)
    raise UserError(
        f"'{title}' holds {images.dtype} of shape {images.shape}, which is not a stack of images. "
        "Save numbers shaped N x H x W x C, N x C x H x W or N x H x W."
    )


def _value_range(images: np.ndarray, title: str) -> tuple[float, float]:
    """One range for the whole array, so that a dark image stays dark."""
    if images.dtype == np.uint8:
        return 0, 255
    lowest, highest = float(images.min()), float(images.max())
    if found := colour.usual_range(lowest, highest, images.dtype.kind in "bf"):
        return found
    raise UserError(
        f"The values in '{title}' run from {lowest:g} to {highest:g}. "
        "Save finite pixels in 0..1, -1..1, 0..255 or 0..65535."
    )


def open_npy(path: Path) -> Source:
    try:
        return ImageArray(np.lib.format.open_memmap(path, "r"), str(path))
    except UserError:
        raise
    except (*READ_ERRORS, ValueError) as error:
        raise _unreadable(path, error) from error


def open_npz(path: Path, image_key: str | None = None, label_key: str | None = None, labels: bool = True) -> Source:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            image_key = _choose(arrays.files, image_key, _IMAGE_KEYS, "image_key")
            label_key = _choose(arrays.files, label_key, _LABEL_KEYS, "label_key")
            others = [key for key in arrays.files if key not in (label_key, "class_names")]
            if image_key is None and len(others) != 1:
                raise UserError(f"Set data.args.image_key to the images in '{path}'. {suggest('', others)}")
            images = _map_member(path, arrays, image_key or others[0])
            if not labels or label_key is None:
                return ImageArray(images, str(path))
            names = [str(name) for name in arrays.get("class_names", ())]
            return ImageArray(images, str(path), _labels(arrays[label_key], names, path))
    except UserError:
        raise
    except (*READ_ERRORS, ValueError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read '{path}': {error}. Save plain arrays with numpy.save or numpy.savez.")


def _choose(keys: list[str], given: str | None, usual: Sequence[str], argument: str) -> str | None:
    if given is not None and given not in keys:
        raise UserError(f"'data.args.{argument}' is '{given}', but there is no such array. {suggest(given, keys)}")
    return given or next((key for name in usual for key in keys if key.lower() == name), None)


def _map_member(path: Path, arrays: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """An uncompressed member is mapped where it lies, so it may be larger than memory."""
    assert arrays.zip is not None
    member = arrays.zip.getinfo(f"{key}.npy")
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(
                member.header_offset + 26
            )  # The lengths of the name and of the extra field, which end the header.
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            if np.lib.format.read_magic(file) == (1, 0):
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                if not dtype.hasobject:
                    return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
    return arrays[key]


def _labels(values: np.ndarray, class_names: list[str], path: Path) -> Labels:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim == 1 and values.dtype.kind in "US":
        return Labels.from_values(values.astype(str).tolist())
    if values.ndim == 1 and (values == np.floor(values.astype(float))).all():
        return Labels.from_values(values.astype(np.int64).tolist(), class_names)
    raise UserError(
        f"The labels in '{path}' are not classes. Save a whole number or a name each, or set data.args.labels=false."
    )
