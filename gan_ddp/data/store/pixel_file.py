"""The file of decoded pixels. All that is read from it is compared with a checksum."""

import io
import os
import weakref
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gan_ddp.errors import UserError

PIXELS, INDEX, CHECKS = "pixels.u8", "index.npy", "checks.npz"
# What opening a damaged folder raises.
DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_BYTES_CHECKED_AT_OPENING, _BYTES_A_SEEK = 64 * 2**20, 256 * 2**10


def write_checks(folder: Path, block: int, **more: Any) -> None:
    """Record the checksums of the index, and of each `block` bytes of pixels. The archive has its own."""
    sums = []
    if (folder / PIXELS).exists():
        with (folder / PIXELS).open("rb") as file:
            sums = [zlib.crc32(each) for each in iter(partial(file.read, block), b"")]
    np.savez(folder / CHECKS, pixels=np.array(sums, np.uint32), index=zlib.crc32((folder / INDEX).read_bytes()), **more)


def read_check(folder: Path, name: str) -> np.ndarray:
    with zipfile.ZipFile(folder / CHECKS) as checks:  # `np.load` would parse the bytes before they are checked.
        return np.load(io.BytesIO(checks.read(f"{name}.npy")))


def read_index(folder: Path) -> np.ndarray:
    if read_check(folder, "index") != zlib.crc32((folder / INDEX).read_bytes()):
        raise ValueError(f"{INDEX} is damaged")
    return np.load(folder / INDEX)


class PixelFile:
    """It is read, not mapped: a mapped file that is cut short kills the process. Ranks share the system's cache."""

    def __init__(self, folder: Path, size: int, block: int, sums: np.ndarray, is_cache: bool) -> None:
        self._path, self._size, self._block, self._is_cache = folder / PIXELS, size, block, is_cache
        self._sums = sums
        self._descriptor = os.open(self._path, os.O_RDONLY)  # Kept, as another run may replace the entry.
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if status.st_size != size:
            raise ValueError(f"{PIXELS} has {status.st_size:,} bytes, not {size:,}")
        if is_cache and status.st_mtime_ns > (folder / INDEX).stat().st_mtime_ns:
            self._check_all()
        else:
            self._check_some()

    def blocks(self, numbers: Iterable[int]) -> np.ndarray:
        """Those blocks, one after another."""
        try:
            return np.frombuffer(bytearray().join(map(self._read_block, numbers)), np.uint8)
        except (OSError, ValueError) as error:
            if not self._is_cache:
                raise UserError(f"Cannot read '{self._path}': {error}. Copy or prepare it again.") from error
            with suppress(OSError):
                self._path.unlink()
            raise UserError(f"Cannot read the cache '{self._path}': {error}. Launch again, to rebuild it.") from error

    def read(self, start: int, length: int) -> np.ndarray:
        first, skipped = divmod(start, self._block)
        return self.blocks(range(first, -(-(start + length) // self._block)))[skipped : skipped + length]

    def _read_block(self, number: int) -> bytes:
        start = number * self._block
        content = os.pread(self._descriptor, self._block, start)
        if len(content) < min(self._block, self._size - start):
            raise ValueError("the pixels are cut short")
        if zlib.crc32(content) != self._sums[number]:
            raise ValueError(f"the pixels are damaged, from byte {start:,}")
        return content

    def _check_some(self) -> None:
        """All of a small file, and evenly spread parts of a large one, so that opening takes a bounded time."""
        count, run = -(-self._size // self._block), -(-_BYTES_A_SEEK // self._block)
        seeks = min(-(-count // run), max(_BYTES_CHECKED_AT_OPENING // (run * self._block), 2))
        for first in np.linspace(0, max(count - run, 0), seeks).astype(int).tolist():
            for number in range(first, min(first + run, count)):
                self._read_block(number)

    def _check_all(self) -> None:
        """Something has written to the file since it was made or last checked."""
        for number in range(len(self._sums)):
            self._read_block(number)
        with suppress(OSError):
            self._path.with_name(INDEX).touch()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned reader opens the file again."""
        return PixelFile, (self._path.parent, self._size, self._block, self._sums, self._is_cache)
