"""A folder of decoded items of any sizes, with their index."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from rich.filesize import decimal

from gan_ddp.config.migrations import migrate_prepared
from gan_ddp.config.schema import spelled
from gan_ddp.data.cells.columns import Cells, Column
from gan_ddp.data.fields import Bands, Frame, Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.history import KEY
from gan_ddp.data.images.decoding import RawImage, UnusableFile
from gan_ddp.data.images.levels import has_alpha, off_white, require_channels
from gan_ddp.data.images.scale import Ranges, as_ranges
from gan_ddp.data.sources.source import EXAMPLES, Labels, Source
from gan_ddp.data.store.index import RECORD, Index
from gan_ddp.data.store.pixel_file import CHECKS, DAMAGE, INDEX, PIXELS, PixelFile, read_check, read_index, write_checks
from gan_ddp.data.store.scanning import Preparation, decoded, decoding_threads, digest_of, scan
from gan_ddp.errors import UserError

VERSION = 2  # Raise it when the layout changes, or when decoding gives other values.
MANIFEST = "gan_ddp_data.json"
FILES = (MANIFEST, PIXELS, INDEX, CHECKS)
_BLOCK = 32 * 2**10  # Bytes under one checksum, where crops are cut from the items.


def write(folder: Path, source: Source, preparation: Preparation, with_values: bool) -> None:
    """Scan a source into an empty folder."""
    if isinstance(preparation, Framing):
        preparation = _with_channels_of(source, preparation)
    preparation, lengths, dtypes = preparation.settled(source.examples(source.in_levels)), list[int](), set[str]()
    framing = preparation if isinstance(preparation, Framing) else Framing()
    with (folder / PIXELS).open("wb") as file:

        def keep(frame: Frame) -> int:
            start = file.tell()
            dtypes.add(frame.values.dtype.str)
            if len(lengths) < EXAMPLES:  # Sizes are known only once items are decoded.
                lengths.append(frame.values.nbytes)
                if with_values and (framing.side or len(lengths) == min(EXAMPLES, len(source))):
                    _require_space(folder, int(np.median(lengths)) * len(source) - start)
            file.write(np.ascontiguousarray(frame.values).data if with_values else b"")
            return start

        # A full-size photo takes tens of megabytes, so few may wait in memory.
        index = scan(source, preparation, keep, largest_chunk=32 if framing.channels else 8 if framing.side else 1)
        file.flush()
        os.fsync(file.fileno())
        (dtype,) = dtypes - {"|u1"} or dtypes  # Photos stay in bytes beside deep images.
        block = lengths[0] if framing.channels and len(dtypes) == 1 else _BLOCK
        layout = {"version": VERSION, "bytes": file.tell(), "block": block, "dtype": dtype}
    np.save(folder / INDEX, index.records)
    names = json.dumps([source.name(row) for row in range(len(source))]).encode()
    write_checks(folder, block, names=np.frombuffer(names, np.uint8), vectors=source.vectors)
    found = {each.name: getattr(index, each.name) for each in fields(index) if each.name != "records"}
    layout |= {"preparation": asdict(preparation), "condition": [asdict(column) for column in source.condition]}
    (folder / MANIFEST).write_text(json.dumps({**layout, "index": found}, indent=1))


def _with_channels_of(source: Source, framing: Framing) -> Framing:
    """Bands are made pictures only for a user who asks for 1 or 3 channels."""
    bands, channels = source.find_channels() if framing.bands is None else (framing.bands, framing.channels or 0)
    if framing.channels and framing.channels != bands:
        require_channels(framing.channels, bands, can_convert=source.scale is not None)
        bands = 0
    if source.scale:
        source.scale.bands = bands
    return replace(framing, bands=bands, channels=channels if framing.channels == 0 else framing.channels)


def _require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded images need {decimal(needed)}, and the disk of '{folder.parent}' has {decimal(free)} free. "
            "Use a larger disk (data.cache_dir), or set data.cache=false to decode images as they are needed."
        )


@dataclass(frozen=True)
class StoredFrame:
    """Stands for an array, of which only the lines that are cut out are read."""

    file: PixelFile
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, window: tuple[slice, ...]) -> np.ndarray:
        top, bottom, _ = window[0].indices(self.shape[0])
        line = math.prod(self.shape[1:]) * self.dtype.itemsize
        lines = self.file.read(self.start + top * line, (bottom - top) * line)
        return lines.view(self.dtype).reshape(-1, *self.shape[1:])[:, *window[1:]].copy()


class Store:
    """Reads the stored values or, where there are none, decodes them from `source`."""

    uses_global_rng = False
    floats = None  # Only a user's own data set has any.

    def __init__(self, folder: Path, kind: type[Any] = Framing, is_cache: bool = False) -> None:
        self.folder = folder
        self.source: Source | None = None
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            if (version := manifest["version"]) > VERSION:
                raise ValueError(f"its format is version {version}, and this gan_ddp reads up to {VERSION}")
            if version < VERSION:
                manifest, records, sums = migrate_prepared(folder, manifest, RECORD)
            else:
                records, sums = read_index(folder), read_check(folder, "pixels")
            found = manifest["index"]
            faults = {int(row): fault for row, fault in found["faults"].items()}
            self.index = Index(
                **found | {"records": records, "faults": faults, "value_ranges": as_ranges(found["value_ranges"])}
            )
            self.preparation = TypeAdapter(kind).validate_python(manifest["preparation"])
            self.condition = TypeAdapter(tuple[Column, ...]).validate_python(manifest.get("condition", ()))
            self.vectors = read_check(folder, "vectors") if self.condition else Source.vectors
            self._block, self._dtype = manifest["block"], np.dtype(manifest["dtype"])
            self._file = PixelFile(folder, manifest["bytes"], self._block, sums, is_cache)
        except DAMAGE as error:
            raise UserError(f"Cannot read the prepared data in '{folder}': {error}. Prepare it again.") from error
        self.faults, self.notes, self.value_ranges = self.index.faults, self.index.notes, self.index.value_ranges

    @cached_property
    def names(self) -> list[str]:
        """Read only when they are needed, as a large set's take more memory than all else."""
        try:
            return json.loads(read_check(self.folder, "names").tobytes())
        except DAMAGE:  # The first release stored none.
            return [f"image {row}" for row in range(len(self.index.records))]

    @property
    def is_slow(self) -> bool:
        return self.source is not None or not getattr(self.preparation, "side", None)

    def size(self, row: int) -> tuple[int, ...]:
        return tuple(filter(None, self.index.records["size"][row].tolist()))

    @property
    def bands(self) -> int:
        return getattr(self.preparation, "bands", None) or 0

    def field(self, rows: Sequence[int] | np.ndarray, size: tuple[int, ...], channels: int | None = None) -> Image:
        """That of crops from those images. It has no alpha unless `channels` ask for it."""
        records = self.index.records[rows]
        known = self.preparation.describe(records["size"], records["is_cut_out"])
        known |= {"value_ranges": self.value_ranges, "clips": self.index.clips}
        if self.bands:
            return Bands((self.bands, *size), **known, axes=self.index.axes)
        return Image((channels or (1 if records["is_grey"].all() else 3), *size), **known)

    def depth(self, rows: Sequence[int]) -> tuple[int, ...]:
        """The least among volumes, and nothing for pictures."""
        shapes = self.index.records["shape"][rows]
        if 0 < (volumes := np.count_nonzero(shapes[:, 3])) < len(shapes):
            raise UserError(f"{volumes:,} of the {len(shapes):,} arrays are volumes. Save them all with the same axes.")
        return (int(shapes[:, 0].min()),) if volumes else ()

    @property
    def is_deep(self) -> bool:
        return isinstance(self.preparation, Framing) and self._dtype != np.uint8

    def content_keys(self, rows: Sequence[int] | np.ndarray, of_files: bool = False) -> np.ndarray:
        return np.frombuffer(self.digest(rows), KEY)[::2] if of_files else self.index.records["content"][rows]

    def are_blank(self, rows: Sequence[int]) -> np.ndarray:
        return self.index.records["is_blank"][rows]

    def digest(self, rows: Sequence[int] | np.ndarray) -> bytes:
        return self.index.records["digest"][rows].tobytes()

    def files(self, rows: Sequence[int] | np.ndarray) -> dict[str, str]:
        """A digest of each of those items, by name."""
        return dict(zip((self.names[row] for row in rows), self.digest(rows).hex(" ", 8).split(), strict=True))

    def read(self, row: int, seed: int = 0) -> np.ndarray | StoredFrame:
        if self.source is None:
            record = self.index.records[row]
            dtype = self._dtype if record["is_deep"] else np.dtype(np.uint8)
            return StoredFrame(self._file, int(record["start"]), self.index.shape(row), dtype)
        try:
            if digest_of(raw := self.source.read(row)).tobytes() != self.digest([row]):
                raise UnusableFile("its content is another")
            return decoded(self.preparation, self.source.in_levels(raw), self.source.name(row)).values
        except (UnusableFile, OSError) as error:
            raise UserError(f"'{self.source.name(row)}' changed during the run: {error}. Put it back.") from error

    @cached_property
    def _is_one_a_block(self) -> bool:
        usable = self.index.usable
        size = math.prod(self.index.shape(usable[0])) * self._dtype.itemsize
        return size == self._block and np.ptp(self.index.records["is_deep"][usable].view(np.uint8)) == 0

    def read_whole(self, rows: np.ndarray) -> np.ndarray:
        """Items that all have one shape, stacked."""
        shape = self.index.shape(self.index.usable[0])
        if self.source is None and self._is_one_a_block:
            blocks = self._file.blocks((self.index.records["start"][rows] // self._block).tolist())
            return blocks.view(self._dtype).reshape(len(rows), *shape)
        with ThreadPoolExecutor(decoding_threads(), "decode") as pool:
            items = list(pool.map(lambda row: self.read(row)[slice(None),], rows.tolist()))
        return np.array(items, self._dtype).reshape(len(rows), *shape)


class PreparedSource(Source):
    """Prepared images as the source of another size or channel count."""

    def __init__(self, store: Store) -> None:
        self._store, self._rows, self.channels = store, store.index.usable, store.preparation.channels
        self.labels = Labels(store.index.class_names, store.index.records["label"][self._rows].astype(np.int64))
        size = spelled(store.preparation.side)
        self.notes = [f"These images were prepared at {size} pixels, and are converted from that."]
        self.axes = store.index.axes

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        ends = np.cumsum([len(column.entries) for column in self._store.condition], dtype=int)
        blocks = np.split(self._store.vectors[self._rows], ends, axis=1) if len(ends) else []
        return {
            column.name: partial(Cells, [*map(column.cell, block)], self.name)
            for column, block in zip(self._store.condition, blocks, strict=False)
        }

    def find_channels(self) -> tuple[int, int]:
        return self._store.bands, self.channels

    @property
    def clips(self) -> bool:
        return self._store.index.clips

    @property
    def value_ranges(self) -> Ranges:
        return self._store.value_ranges

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> RawImage:
        levels = self._store.read_whole(self._rows[index : index + 1])[0]
        return off_white(levels).astype(levels.dtype) if has_alpha(levels) and not self._store.bands else levels
