"""An entry of the cache that holds named images of any sizes, for tasks that pair or crop them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import numpy as np

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.cache.entries import cache_folder, find_or_build, new_entry, slot_name
from gan_ddp.data.cache.pixel_file import DAMAGE, INDEX, PIXELS, PixelFile, read_index, write_checks
from gan_ddp.data.cache.prepared import PreparedSource, decode_again, require_space
from gan_ddp.data.cache.scanning import decode_each
from gan_ddp.data.decoding import RawImage, UnusableImage
from gan_ddp.data.depth.scale import Ranges, as_ranges
from gan_ddp.data.framing import Frame, Framing
from gan_ddp.data.limits import memory_for
from gan_ddp.data.origins import Origin
from gan_ddp.data.source import Source
from gan_ddp.errors import UserError

_VERSION = "frames 2"  # Raise it when the layout changes, or when framing gives other pixels.
_MANIFEST, _BLOCK = "frames.json", 32 * 2**10
_RECORD = np.dtype([("start", "i8"), ("shape", "i8", 3), ("size", "i8", 2), ("is_grey", "?"), ("digest", "u1", 8)])
_EXAMPLES = 16  # Enough images to judge the rest by.


@dataclass(frozen=True)
class StoredFrame:
    """Stands for an H x W x C array, of which only the lines that are cut out are read."""

    pixels: PixelFile
    start: int
    shape: tuple[int, int, int]

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        height, width, channels = self.shape
        top, bottom, _ = window[0].indices(height)
        lines = self.pixels.read(self.start + top * width * channels, (bottom - top) * width * channels)
        return lines.reshape(-1, width, channels)[:, window[1]].copy()


class CachedFrames:
    """Reads the stored pixels or, where there are none, from `source`."""

    uses_global_rng = False
    floats = None  # Only a user's own data set has any.

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / _MANIFEST).read_text())
        self.names: list[str] = manifest["names"]
        self.notes: list[str] = manifest["notes"]
        self.faults: dict[int, str] = dict(manifest["faults"])
        self.value_ranges = as_ranges(manifest["value_ranges"])
        self.framing = Framing(**manifest["framing"])
        self.source: Source | None = None
        self._records, self._pixels = read_index(folder), PixelFile(folder, manifest["bytes"], _BLOCK, is_cache=True)

    @property
    def is_slow(self) -> bool:
        return self.source is not None or not self.framing.side

    def size(self, row: int) -> tuple[int, int]:
        return tuple(self._records["size"][row].tolist())

    def channels(self, rows: list[int]) -> int:
        return 1 if self._records["is_grey"][rows].all() else 3

    def digest(self, rows: list[int]) -> bytes:
        return self._records["digest"][rows].tobytes()

    def files(self) -> dict[str, str]:
        """A digest of each usable image, by name."""
        return {name: self.digest([row]).hex() for row, name in enumerate(self.names) if row not in self.faults}

    def read(self, row: int, seed: int) -> np.ndarray | StoredFrame:
        record = self._records[row]
        if self.source is not None:
            return decode_again(self.source, row, record["digest"], lambda raw: self.framing(raw).pixels)
        return StoredFrame(self._pixels, int(record["start"]), tuple(record["shape"].tolist()))


class _Chosen(Source):
    """The images of a source whose names match a pattern, without their labels."""

    def __init__(self, source: Source, pattern: str) -> None:
        self._source, self.scale = source, source.scale
        self._rows = [row for row in range(len(source)) if re.search(pattern, source.name(row))]
        if source.stream_order is not None:
            place_of = {row: place for place, row in enumerate(self._rows)}
            self.stream_order = [place_of[row] for row in source.stream_order if row in place_of]
        self.notes = source.notes if isinstance(source, PreparedSource) else ()  # All other notes are about labels.

    @property
    def value_ranges(self) -> Ranges:
        return self._source.value_ranges

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> RawImage:
        return self._source.read(self._rows[index])

    def name(self, index: int) -> str:
        return self._source.name(self._rows[index])


def open_frames(origin: Origin, config: DataConfig, framing: Framing, pattern: str = "") -> CachedFrames:
    """The entry for those images of a source whose names match `pattern`, built if need be."""
    name = slot_name(origin, config.args, framing.side or "full", _VERSION, astuple(framing), pattern)
    entry = cache_folder(config) / "data" / name / f"{origin.state}-{'pixels' if config.cache else 'index'}"

    def open_source() -> Source:
        source = origin.open()
        if not config.cache:
            source.require_random_access()
        return _Chosen(source, pattern)

    def find() -> CachedFrames | None:
        with suppress(*DAMAGE):  # Missing or damaged: it gets built.
            return CachedFrames(entry)
        return None

    def build() -> CachedFrames:
        source = open_source()
        with new_entry(entry, origin) as draft:
            _write(draft, source, framing.settled(_examples(source)), with_pixels=config.cache)
        return CachedFrames(entry)

    frames = find_or_build(origin, entry.parent, find, build)
    if not config.cache:
        frames.source = open_source().rescaled(frames.value_ranges)
    return frames


def _examples(source: Source) -> Iterator[RawImage]:
    step = max(len(source) // _EXAMPLES, 1)
    for row in source.stream_order or range(len(source)):
        if row % step == 0:
            with suppress(UnusableImage, UserError), memory_for(source.name(row)):  # The scan tells of them.
                yield source.in_bytes(source.read(row))


def _write(folder: Path, source: Source, framing: Framing, with_pixels: bool) -> None:
    records = np.zeros(len(source), _RECORD)
    lengths: list[int] = []
    with (folder / PIXELS).open("wb") as file:

        def keep(row: int, frame: Frame) -> None:
            records[row] = file.tell(), frame.pixels.shape, frame.size, frame.is_grey, 0
            if with_pixels:
                lengths.append(frame.pixels.nbytes)
                if len(lengths) == min(_EXAMPLES, len(source)):  # Sizes are known only once images are decoded.
                    require_space(folder, int(np.median(lengths)) * len(source) - file.tell())
                file.write(frame.pixels.tobytes())

        # A full-size photo takes tens of megabytes, so few may wait in memory.
        records["digest"], faults = decode_each(source, framing, keep, largest_chunk=8 if framing.side else 1)
        file.flush()
        os.fsync(file.fileno())
        manifest = {
            "bytes": file.tell(),
            "framing": asdict(framing),
            "value_ranges": source.value_ranges,
            "notes": list(source.notes),
            "faults": sorted(faults.items()),
            "names": [source.name(row) for row in range(len(source))],
        }
    np.save(folder / INDEX, records)
    write_checks(folder, _BLOCK)
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))
