"""Images stacked in one array: `.npy` and `.npz` files."""

import math
import mmap
import re
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from gan_ddp.data.cells.columns import Cells
from gan_ddp.data.images.axes import Axes, channels_last, guess_axes
from gan_ddp.data.images.decoding import RawImage
from gan_ddp.data.limits import UnusableFile, check_count, check_image, check_unpacked, memory_for
from gan_ddp.data.sources.containers import READ_ERRORS
from gan_ddp.data.sources.source import Labels, Source
from gan_ddp.data.sources.splits import HELD_OUT, SPLIT_OF, usual_spelling
from gan_ddp.errors import UserError, suggest

_IMAGE_KEYS = ("images", "x_train", "train_images", "x", "data", "imgs", "arr_0")
_LABEL_KEYS = ("labels", "y_train", "train_labels", "y", "label", "targets", "arr_1")
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


class ImageArray(Source):
    def __init__(self, images: np.ndarray, title: str, labels: Labels | None = None, axes: Axes | None = None) -> None:
        if (
            not images.size
            or images.dtype.kind not in "buif"
            or images.ndim not in (3, 4, 5)
            or (images.ndim == 3 and images.shape[2] <= 4 and not axes)
        ):
            raise UserError(
                f"'{title}' holds {images.dtype} of shape {images.shape}, which is not a stack of images. Save numbers "
                "shaped N x H x W, or with channels or a depth too, such as N x H x W x C and N x C x D x H x W."
            )
        if axes and len(axes) != images.ndim - 1:
            raise UserError(f"data.args.axes is {axes}, but a sample of '{title}' has the shape {images.shape[1:]}.")
        check_shape(images.shape, images.itemsize, title)
        self.axes = axes or guess_axes(images.shape[1:])
        self._images = channels_last(images, self.axes)
        self.channels = 1 if self._images.shape[-1] <= 2 else 3
        self.labels, self.beside = labels or Labels(), dict[str, Callable[[], Cells]]()
        if self.labels.class_names and len(self.labels.indices) != len(images):
            raise UserError(
                f"'{title}' has {len(images):,} images but {len(self.labels.indices):,} labels. "
                "Give one label an image, or set data.args.labels=false."
            )

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        return self.beside

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> RawImage:
        return _copy_of(self._images[index])


def _copy_of(view: np.ndarray) -> np.ndarray:
    """Touching the map of a file that has been cut short would kill the process."""
    owner: object = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(view, np.memmap) and isinstance(owner, mmap.mmap):
        start = view.offset - view.offset % mmap.ALLOCATIONGRANULARITY
        if owner.size() < start + len(owner):
            raise UnusableFile(f"'{view.filename}' is cut short")
    return np.array(view)


def check_shape(shape: Sequence[int], item_bytes: int, title: str) -> None:
    check_count(shape[0] if shape else 0, title)
    *bands, height, width = sorted([1, 1, *shape[1:]])
    try:
        check_image(width, height, math.prod(bands) * item_bytes)
    except UnusableFile as error:
        raise UserError(f"Cannot use the first image of '{title}': {error}. Save smaller images.") from None


def open_npy(path: Path, axes: Axes | None = None) -> Source:
    with _reading_arrays(path):
        return ImageArray(np.lib.format.open_memmap(path, "r"), str(path), axes=axes)


def open_npz(
    path: Path,
    image_key: str | None = None,
    label_key: str | None = None,
    labels: bool = True,
    split: str | None = None,
    axes: Axes | None = None,
) -> Source:
    with _reading_arrays(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        keys = arrays.files
        for argument, given in {"image_key": image_key, "label_key": label_key}.items():
            if given is not None and given not in keys:
                raise UserError(
                    f"'data.args.{argument}' is '{given}', but there is no such array. {suggest(given, keys)}"
                )
        usual_labels = label_key or _first_of(keys, _LABEL_KEYS)
        usual_images = _usual_images(keys, usual_labels)
        chosen = image_key or usual_images
        if split is not None:
            named = None if image_key else _of_split(keys, _IMAGE_WORDS, [usual_spelling(split)])
            image_key = (chosen and _in_split(keys, chosen, usual_spelling(split))) or named or image_key
            label_key = label_key and (_in_split(keys, label_key, usual_spelling(split)) or label_key)
        else:
            image_key = chosen
        if image_key is None:
            others = [key for key in keys if key not in (usual_labels, "class_names")]
            raise UserError(f"Set data.args.image_key to the images in '{path}'. {suggest('', others)}")
        images = _map_member(path, arrays, image_key)
        if label_key is None:
            is_usual = image_key == usual_images or not (usual_images or _words(image_key) & SPLIT_OF.keys())
            label_key = _partner(keys, image_key, is_usual)
        found = None
        if labels and label_key is not None:
            names = [str(name) for name in _map_member(path, arrays, "class_names")] if "class_names" in keys else []
            found = _labels(_map_member(path, arrays, label_key), names)
        source = ImageArray(images, str(path), found, axes)
        if labels and label_key is not None and found is None:
            source.label_notes = [
                f"'{label_key}' holds no classes. data.condition={label_key} trains on it as vectors."
            ]
        # The arrays of a held-out split go by the names of the training split's.
        own = {key: split and _in_split(keys, key, usual_spelling(split)) for key in keys if key != image_key}
        source.beside = {key: partial(_cells, path, named or key, len(images)) for key, named in own.items()}
        if labels and usual_labels and label_key is None:
            note = f"'{usual_labels}' is not taken for the labels of '{image_key}'. data.args.label_key names them."
            source.label_notes = [note]
        source.other_splits = [each for each in HELD_OUT if _in_split(keys, image_key, each) not in (None, image_key)]
        return source


@contextmanager
def _reading_arrays(path: Path) -> Iterator[None]:
    try:
        with memory_for(path):
            yield
    except UserError:
        raise
    # NumPy parses a header as Python.
    except (
        *READ_ERRORS,
        ValueError,
        TypeError,
        KeyError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        raise UserError(f"Cannot read '{path}': {error}. Save plain arrays with numpy.save or numpy.savez.") from error


def _first_of(keys: list[str], usual: Sequence[str]) -> str | None:
    return next((key for name in usual for key in keys if key.lower() == name), None)


def _words(key: str) -> set[str]:
    return set(map(usual_spelling, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", key)))


def _of_split(keys: list[str], role: set[str], others: Sequence[str] | set[str]) -> str | None:
    """The key that has a word for its role, and beside it just these."""
    return next((key for key in keys if _words(key) & role and _words(key) - role == set(others)), None)


def _in_split(keys: list[str], key: str, split: str) -> str | None:
    """The key that is named like another, but for the split: x_test for x_train, and test_images for images."""
    wanted = _words(key) - {"train"} | {split}
    return next((each for each in keys if _words(each) == wanted), None)


def _usual_images(keys: list[str], label_key: str | None) -> str | None:
    others = [key for key in keys if key not in (label_key, "class_names")]
    only = others[0] if len(others) == 1 else None
    return _first_of(keys, _IMAGE_KEYS) or only or _of_split(keys, _IMAGE_WORDS, ["train"])


def _partner(keys: list[str], image_key: str, is_usual: bool) -> str | None:
    """The labels named like the images: y_test for x_test, arr_3 for arr_2. Plain `labels` go with the usual images."""
    if (unnamed := re.fullmatch(r"arr_(\d*[02468])", image_key)) and (key := f"arr_{int(unnamed[1]) + 1}") in keys:
        return key
    rest = _words(image_key) - _IMAGE_WORDS
    keys = sorted(keys, key=lambda key: [*_LABEL_KEYS, key.lower()].index(key.lower()))
    if found := _of_split(keys, _LABEL_WORDS, rest):
        return found
    is_held_out = bool(rest & {"val", "test"})
    candidates = [key for key in keys if not (is_held_out and "train" in _words(key))]
    return _first_of(candidates, _LABEL_KEYS) if is_usual else None


def _map_member(path: Path, arrays: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """An uncompressed member is mapped where it lies, so it may be larger than memory."""
    assert arrays.zip is not None
    member = arrays.zip.getinfo(f"{key}.npy")
    with arrays.zip.open(member) as file:
        is_first_format = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
        (shape, is_fortran, dtype), header_bytes = read_header(file), file.tell()
    if (size := math.prod(shape) * dtype.itemsize) > member.file_size and not dtype.hasobject:
        raise ValueError(f"'{key}' is cut short")
    check_shape(shape, dtype.itemsize, str(path))
    if member.compress_type != zipfile.ZIP_STORED or dtype.hasobject or not size:
        check_unpacked(size, path)
        return arrays[key]
    with path.open("rb") as stored:
        stored.seek(member.header_offset + 26)  # The lengths of the name and of the extra field end the header.
        start = sum(struct.unpack("<HH", stored.read(4))) + stored.tell() + header_bytes
    return np.memmap(path, dtype, "r", start, shape, "F" if is_fortran else "C")


def _cells(path: Path, key: str, count: int) -> Cells:
    with _reading_arrays(path), np.load(path) as arrays:
        values = _map_member(path, arrays, key)
    if values.shape[:1] != (count,):
        raise UserError(
            f"'{key}' in '{path}' has the shape {values.shape}. Save a row for each of its {count:,} images."
        )
    return Cells(values, lambda row: f"{path.name}, row {row} (from 0)")


def _labels(values: np.ndarray, class_names: list[str]) -> Labels | None:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim == 1 and values.dtype.kind in "US":
        return Labels.from_values(values.astype(str).tolist())
    if values.ndim == 1 and (values == np.floor(values.astype(float))).all():
        return Labels.from_values(values.astype(np.int64).tolist(), class_names)
    return None
