"""A folder of decoded images: an entry of the cache, or what `gan-ddp prepare --out` writes."""

import json
import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from gan_ddp.config.schema import spelled
from gan_ddp.data.cache.pixel_file import CHECKS, DAMAGE, INDEX, PIXELS, PixelFile, read_check, read_index, write_checks
from gan_ddp.data.cache.scanning import Inventory, decoding_threads, digest_of, scan
from gan_ddp.data.decoding import ImageFormat, RawImage, UnusableImage, decode
from gan_ddp.data.depth.scale import Ranges, as_ranges
from gan_ddp.data.source import Labels, Source
from gan_ddp.data.training_set import Indices, TrainingSet
from gan_ddp.errors import UserError

VERSION = 1  # Raise it when the layout changes, or when decoding gives other pixels.
MANIFEST = "gan_ddp_data.json"
FILES = (MANIFEST, PIXELS, INDEX, CHECKS)
_LOOKED_AT_FOR_BLANKS = 64


def write(folder: Path, source: Source, target: ImageFormat, with_pixels: bool) -> None:
    """Scan a source into an empty folder. An image's place follows from its index, so skipped ones leave holes."""
    image_bytes = math.prod(target.stored_shape)
    if with_pixels:
        require_space(folder, len(source) * image_bytes)
        with (folder / PIXELS).open("wb", buffering=0) as file:
            file.truncate(len(source) * image_bytes)

            def keep(index: int, pixels: np.ndarray) -> None:
                if os.pwrite(file.fileno(), pixels.tobytes(), index * image_bytes) < image_bytes:
                    raise OSError("the disk is full")

            inventory = scan(source, target, keep)
            os.fsync(file.fileno())
    else:
        inventory = scan(source, target)
    manifest = {"version": VERSION, "stored": len(source) if with_pixels else 0, **asdict(inventory)}
    np.save(folder / INDEX, np.stack([manifest.pop("rows"), manifest.pop("labels")]))
    names = json.dumps([source.name(row) for row in range(len(source))]).encode()
    write_checks(folder, image_bytes, digests=manifest.pop("digests"), names=np.frombuffer(names, np.uint8))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded images need {decimal(needed)}, and the disk of '{folder.parent}' has {decimal(free)} free. "
            "Use a larger disk (data.cache_dir), or set data.cache=false to decode images as they are needed."
        )


def decode_again(source: Source, row: int, digest: np.ndarray, decoder: Callable[[RawImage], np.ndarray]) -> np.ndarray:
    """An image that the scan found usable, with that `digest`."""
    try:
        if not np.array_equal(digest_of(raw := source.read(row)), digest):
            raise UnusableImage("its content is another")
        return decoder(source.in_bytes(raw))
    except (UnusableImage, OSError) as error:
        raise UserError(f"'{source.name(row)}' changed during the run: {error}. Put it back.") from error


class PreparedImages(TrainingSet):
    """Reads the stored pixels or, where there are none, from `source`."""

    def __init__(self, folder: Path, is_cache: bool = False) -> None:
        self.folder = folder
        self.source: Source | None = None
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            if (version := manifest.pop("version")) != VERSION:
                raise ValueError(f"its format is version {version}, not {VERSION}")
            stored = manifest.pop("stored")
            target = manifest["image_format"] = ImageFormat(**manifest["image_format"])
            rows, labels = read_index(folder)
            self.inventory = Inventory(**manifest, rows=rows, labels=labels, digests=read_check(folder, "digests"))
            block = math.prod(target.stored_shape)
            self._pixels = PixelFile(folder, stored * block, block, is_cache) if stored else None
            if self.inventory.digests is None:
                self._check_without_checksums()
        except DAMAGE as error:
            raise UserError(f"Cannot read the prepared data in '{folder}': {error}. Prepare it again.") from error
        self.class_names, self.fingerprint = self.inventory.class_names, self.inventory.fingerprint
        self.value_ranges = as_ranges(self.inventory.value_ranges)
        self.item_shape = (target.channels, *target.stored_shape[:2])

    @property
    def has_pixels(self) -> bool:
        return self._pixels is not None

    def __len__(self) -> int:
        return len(self.inventory.rows)

    def class_sizes(self) -> list[int]:
        counts = np.bincount(self.inventory.labels, minlength=len(self.class_names))
        return counts[: len(self.class_names)].tolist()

    def fetch(self, indices: Indices, seeds: object = None) -> tuple[Tensor, Tensor]:
        chosen = np.asarray(indices, np.int64)
        rows = self.inventory.rows[chosen]
        pixels = self._read(rows)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(self.inventory.labels[chosen])

    def files(self) -> dict[str, tuple[str, str]]:
        rows, labels, digests = self.inventory.rows, self.inventory.labels, self.inventory.digests
        try:
            if digests is None or (stored := read_check(self.folder, "names")) is None:
                return {}
        except DAMAGE:  # The names only serve a message.
            return {}
        names, classes = json.loads(stored.tobytes()), self.class_names or [""]
        contents = digests[rows].tobytes().hex(" ", digests.shape[1]).split()
        return {
            names[row]: (content, classes[label])
            for row, content, label in zip(rows.tolist(), contents, labels.tolist(), strict=True)
        }

    def _read(self, rows: np.ndarray) -> np.ndarray:
        source, target, digests = self.source, self.inventory.image_format, self.inventory.digests
        if self._pixels is not None:
            return self._pixels.blocks(rows.tolist()).reshape(len(rows), *target.stored_shape)
        assert source is not None and digests is not None
        pixels = np.empty((len(rows), *target.stored_shape), np.uint8)

        def fill(place: int, row: int) -> None:
            pixels[place] = decode_again(source, row, digests[row], lambda raw: decode(raw, target))

        with ThreadPoolExecutor(decoding_threads(), "decode") as pool:
            list(pool.map(fill, range(len(rows)), rows.tolist()))
        return pixels

    def _check_without_checksums(self) -> None:
        """Release 0.1.0 wrote none. The usual damage is zeros, and those can be seen."""
        rows = self.inventory.rows
        if self._pixels is None or (np.diff(rows) <= 0).any():
            raise ValueError(f"{INDEX} is damaged or outdated")
        some = rows[:: math.ceil(len(rows) / _LOOKED_AT_FOR_BLANKS)]
        if (blank := sum(not image.any() for image in self._read(some))) == len(some):
            raise ValueError(f"{PIXELS} holds only zeros")
        if blank:
            self.inventory.notes.append(
                f"{blank} of {len(some)} images that were looked at are all black. If the originals are not, "
                f"'{self.folder}' is damaged: delete it, and prepare the data again."
            )


class PreparedSource(Source):
    """Prepared images as the source of another size or channel count."""

    def __init__(self, images: PreparedImages) -> None:
        self._images = images
        self.channels = images.item_shape[0]
        self.labels = Labels(images.class_names, images.inventory.labels)
        size = spelled(images.item_shape[1:])
        self.notes = [f"These images were prepared at {size} pixels, and are converted from that."]

    @property
    def value_ranges(self) -> Ranges:
        return self._images.value_ranges

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> RawImage:
        return self._images[index][0].permute(1, 2, 0).numpy()
