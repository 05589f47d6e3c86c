"""A folder of decoded images: an entry of the cache, or what `gan-ddp prepare --out` writes."""

import json
import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from gan_ddp.config.schema import spelled
from gan_ddp.data.cache.scanning import Inventory, decoding_threads, scan
from gan_ddp.data.decoding import ImageFormat, RawImage, UnusableImage, decode
from gan_ddp.data.source import Labels, Source
from gan_ddp.data.training_set import Indices, TrainingSet
from gan_ddp.errors import UserError

VERSION = 1  # Raise it when the layout changes, or when decoding gives other pixels.
MANIFEST = "gan_ddp_data.json"
_PIXELS, _INDEX = "pixels.u8", "index.npy"
FILES = (MANIFEST, _PIXELS, _INDEX)


def write(folder: Path, source: Source, target: ImageFormat, with_pixels: bool) -> None:
    """Scan a source into an empty folder. An image's place follows from its index, so skipped ones leave holes."""
    image_bytes = math.prod(target.stored_shape)
    if with_pixels:
        require_space(folder, len(source) * image_bytes)
        with (folder / _PIXELS).open("wb", buffering=0) as file:
            file.truncate(len(source) * image_bytes)

            def keep(index: int, pixels: np.ndarray) -> None:
                if os.pwrite(file.fileno(), pixels.tobytes(), index * image_bytes) < image_bytes:
                    raise OSError("the disk is full")

            inventory = scan(source, target, keep)
            os.fsync(file.fileno())
    else:
        inventory = scan(source, target)
    manifest = {"version": VERSION, "stored": len(source) if with_pixels else 0, **asdict(inventory)}
    np.save(folder / _INDEX, np.stack([manifest.pop("rows"), manifest.pop("labels")]))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded images need {decimal(needed)}, and the disk of '{folder.parent}' has {decimal(free)} free. "
            "Use a larger disk (data.cache_dir), or set data.cache=false to decode images as they are needed."
        )


def decode_again(source: Source, row: int, decoder: Callable[[RawImage], np.ndarray]) -> np.ndarray:
    """An image that the scan found usable."""
    try:
        return decoder(source.read(row))
    except UnusableImage as error:
        raise UserError(f"'{source.name(row)}' changed during the run: {error}. Put it back.") from error


class PreparedImages(TrainingSet):
    """Reads pixels through a memory map that a node's ranks share or, where none are stored, from `source`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source: Source | None = None
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            if (version := manifest.pop("version")) != VERSION:
                raise ValueError(f"its format is version {version}, not {VERSION}")
            self._stored = manifest.pop("stored")
            target = manifest["image_format"] = ImageFormat(**manifest["image_format"])
            rows, labels = np.load(folder / _INDEX)
            self.inventory = Inventory(**manifest, rows=rows, labels=labels)
            self._pixels = self._map_pixels()
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise UserError(f"Cannot read the prepared data in '{folder}': {error}. Prepare it again.") from error
        self.class_names, self.fingerprint = self.inventory.class_names, self.inventory.fingerprint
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
        pixels = self._decode(rows) if self._pixels is None else self._pixels.take(rows, axis=0)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(self.inventory.labels[chosen])

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        source, target = self.source, self.inventory.image_format
        assert source is not None
        pixels = np.empty((len(rows), *target.stored_shape), np.uint8)

        def fill(place: int, row: int) -> None:
            pixels[place] = decode_again(source, row, lambda raw: decode(raw, target))

        with ThreadPoolExecutor(decoding_threads(), "decode") as pool:
            list(pool.map(fill, range(len(rows)), rows.tolist()))
        return pixels

    def _map_pixels(self) -> np.ndarray | None:
        shape = (self._stored, *self.inventory.image_format.stored_shape)
        return np.asarray(np.memmap(self.folder / _PIXELS, np.uint8, "r", shape=shape)) if self._stored else None

    # A DataLoader's spawned workers map the file again, where pickle would copy it.
    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pixels": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._pixels = self._map_pixels()


class PreparedSource(Source):
    """Prepared images as the source of another size or channel count."""

    def __init__(self, images: PreparedImages) -> None:
        self._images = images
        self.channels = images.item_shape[0]
        self.labels = Labels(images.class_names, images.inventory.labels)
        size = spelled(images.item_shape[1:])
        self.notes = [f"These images were prepared at {size} pixels, and are converted from that."]

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> RawImage:
        return self._images[index][0].permute(1, 2, 0).numpy()
