"""MNIST-style IDX files, gzipped or not."""

import gzip
import hashlib
import math
import re
import struct
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from gan_ddp.data.limits import check_count, check_unpacked, memory_for
from gan_ddp.data.sources.arrays import ImageArray, check_shape
from gan_ddp.data.sources.containers import READ_ERRORS
from gan_ddp.data.sources.source import Labels, Source
from gan_ddp.errors import UserError, suggest

FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
# IDX files carry no names, so Fashion-MNIST's two splits are recognised by the start of their labels' SHA-256.
_FASHION_LABELS = ("657fbd221bfc9f41", "3d0e6c6ea990b53b")
_IMAGES = re.compile(r"images([-._])idx3(?=[-._]ubyte(\.gz)?$)", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"
_MOST_GROWTH = 1032  # No gzip file unpacks to more than this times its size.
_PIECE = 2**24


def is_idx(name: str) -> bool:
    return re.search(r"idx[13][-._]ubyte(\.gz)?$", name, re.IGNORECASE) is not None


def open_idx(paths: list[Path], split: str | None = None, labels: bool = True) -> Source:
    """One split among some IDX files: by default the training split, or the only one."""
    splits: dict[str, list[Path]] = {}
    for path in sorted(paths):
        if found := _IMAGES.search(path.name):
            splits.setdefault(path.name[: found.start()].strip("-._").lower().replace("t10k", "test"), []).append(path)
    wanted = (split or "train").replace("t10k", "test")
    matches = [wanted] if wanted in splits else [name for name in splits if name.endswith(wanted)]
    if split is None and len(splits) == 1:
        matches = list(splits)
    if len(matches) != 1:
        raise UserError(
            f"Set data.args.split to one of the IDX image files in '{paths[0].parent}'. {suggest(wanted, splits)}"
        )
    images, *namesakes = splits[matches[0]]
    others = [path for path in namesakes if _home(path) != _home(images)]
    partner = _IMAGES.sub(r"labels\1idx1", images.name).lower().removesuffix(".gz")
    partners = [path for path in paths if path.name.lower().removesuffix(".gz") == partner]
    partners.sort(key=lambda path: path.parent != images.parent)
    pixels = read_idx(images)
    partners = [path for path in partners if _home(path) not in map(_home, others)]
    if images.name.lower().startswith("emnist") and pixels.ndim == 3:
        pixels = pixels.transpose(0, 2, 1)  # Its files store columns, where all others store rows.
    source = ImageArray(pixels, str(images), _labels(partners[0]) if labels and partners else None)
    source.other_splits = ["test"] if matches == ["train"] and "test" in splits else []
    if others:
        source.notes = [f"'{images}' is used, and '{others[0]}' is not. To choose, give a subfolder as the source."]
    return source


def _home(path: Path) -> Path:
    """Unpacking may put each file in a folder named after it."""
    return path.parent.parent if is_idx(path.parent.name) else path.parent


def _labels(path: Path) -> Labels:
    values = read_idx(path)
    check_count(values.size, path)
    is_fashion = hashlib.sha256(values.tobytes()).hexdigest().startswith(_FASHION_LABELS)
    return Labels.from_values(values.ravel().tolist(), FASHION_CLASSES if is_fashion else ())


def read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as stored, memory_for(path):
            is_packed = stored.peek(2)[:2] == b"\x1f\x8b"  # Browsers unpack downloads without renaming them.
            file = gzip.GzipFile(fileobj=stored) if is_packed else stored
            if file.read(3) != _UNSIGNED_BYTES:
                raise ValueError("it is not an IDX file of bytes")
            axes = ord(file.read(1) or b"\0")
            if not 1 <= axes <= 4 or len(header := file.read(4 * axes)) < 4 * axes:
                raise ValueError("its header is damaged")
            size = math.prod(shape := struct.unpack(f">{axes}I", header))
            if size > path.stat().st_size * _MOST_GROWTH if is_packed else file.tell() + size > path.stat().st_size:
                raise ValueError(f"it is cut short of the {decimal(size)} that its header claims")
            check_shape(shape, 1, str(path))
            if not is_packed:
                return np.memmap(path, np.uint8, "r", file.tell(), shape)
            check_unpacked(size, path)
            content = np.empty(size, np.uint8)
            for start in range(0, size, _PIECE):
                if file.readinto(piece := content[start : start + _PIECE].data) < len(piece):
                    raise ValueError("it is cut short")
            file.read(1)  # The checksum comes after the last byte.
            return content.reshape(shape)
    except UserError:
        raise
    except (*READ_ERRORS, ValueError) as error:
        raise UserError(f"Cannot read '{path}': {error}. Fetch it again.") from error
