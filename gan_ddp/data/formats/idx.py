"""MNIST-style IDX files, gzipped or not."""

import gzip
import hashlib
import math
import re
from pathlib import Path

import numpy as np

from gan_ddp.data.formats.arrays import ImageArray
from gan_ddp.data.formats.containers import READ_ERRORS
from gan_ddp.data.source import Labels, Source
from gan_ddp.errors import UserError, suggest

FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
# IDX files carry no names, so Fashion-MNIST's two splits are recognised by the start of their labels' SHA-256.
_FASHION_LABELS = ("657fbd221bfc9f41", "3d0e6c6ea990b53b")
_IMAGES = re.compile(r"images([-._])idx3(?=[-._]ubyte(\.gz)?$)", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(name: str) -> bool:
    return re.search(r"idx[13][-._]ubyte(\.gz)?$", name, re.IGNORECASE) is not None


def open_idx(paths: list[Path], split: str | None = None, labels: bool = True) -> Source:
    """One split among some IDX files: by default the training split, or the only one."""
    splits: dict[str, Path] = {}
    for path in sorted(paths):
        if found := _IMAGES.search(path.name):
            splits.setdefault(path.name[: found.start()].strip("-._").lower().replace("t10k", "test"), path)
    wanted = (split or "train").replace("t10k", "test")
    matches = [wanted] if wanted in splits else [name for name in splits if name.endswith(wanted)]
    if split is None and len(splits) == 1:
        matches = list(splits)
    if len(matches) != 1:
        raise UserError(
            f"Set data.args.split to one of the IDX image files in '{paths[0].parent}'. {suggest(wanted, splits)}"
        )
    images = splits[matches[0]]
    partner = _IMAGES.sub(r"labels\1idx1", images.name).lower().removesuffix(".gz")
    partners = [path for path in paths if path.name.lower().removesuffix(".gz") == partner]
    partners.sort(key=lambda path: path.parent != images.parent)
    return ImageArray(read_idx(images), str(images), _labels(partners[0]) if labels and partners else None)


def _labels(path: Path) -> Labels:
    values = read_idx(path).ravel()
    is_fashion = hashlib.sha256(values.tobytes()).hexdigest().startswith(_FASHION_LABELS)
    return Labels.from_values(values.tolist(), FASHION_CLASSES if is_fashion else ())


def read_idx(path: Path) -> np.ndarray:
    try:
        content: np.ndarray = np.memmap(path, np.uint8, "r")
        if content[:2].tobytes() == b"\x1f\x8b":  # Browsers unpack downloads without renaming them.
            content = np.frombuffer(gzip.decompress(content.data), np.uint8)
        if content[:3].tobytes() != _UNSIGNED_BYTES:
            raise ValueError("it is not an IDX file of bytes")
        start = 4 + 4 * int(content[3])
        shape = content[4:start].view(">u4").tolist()
        if len(content) < start + math.prod(shape):
            raise ValueError("it is cut short")
        return content[start : start + math.prod(shape)].reshape(shape)
    except (*READ_ERRORS, ValueError, IndexError) as error:
        raise UserError(f"Cannot read '{path}': {error}. Fetch it again.") from error
