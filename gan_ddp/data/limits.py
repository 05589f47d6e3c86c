"""How much one file, image or array may claim. Each is judged from a header, before the memory is taken."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from rich.filesize import decimal

from gan_ddp.errors import UserError

MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach about 410 million.
MAX_BYTES = 1_800_000_000  # Of a file, and of an image once it is decoded.
MAX_PACKED_BYTES = 1_000_000_000  # Of a file inside another, which takes twice that to unpack.
MAX_IMAGES = 200_000_000
_LARGE_BYTES = 200_000_000

_large_image = threading.RLock()
_turn: ContextVar[ExitStack | None] = ContextVar("turn", default=None)


class UnusableFile(Exception):
    """One item cannot be trained on. The message says why."""


def too_many_pixels() -> UnusableFile:
    return UnusableFile(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def check_file(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise UnusableFile(f"its size, {decimal(size)}, is over the limit of {decimal(limit)}")
    _wait_if_large(size)


def read_file(path: Path) -> bytes:
    check_file(path.stat().st_size)
    return path.read_bytes()


def check_image(width: int, height: int, bytes_a_pixel: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels()
    if (size := width * height * bytes_a_pixel) > MAX_BYTES:
        raise UnusableFile(
            f"it is too large: its {width}x{height} pixels take {decimal(size)}, over the limit of {decimal(MAX_BYTES)}"
        )
    _wait_if_large(size)


def _wait_if_large(size: int) -> None:
    if size > _LARGE_BYTES and (turn := _turn.get()) is not None:
        turn.enter_context(_large_image)


def check_count(images: int, title: object) -> None:
    if images > MAX_IMAGES:
        raise UserError(f"'{title}' claims {images:,} images, over the limit of {MAX_IMAGES:,}. Use a part of them.")


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_unpacked(size: int, title: object) -> None:
    memory = machine_memory()
    if size > memory:
        raise UserError(
            f"'{title}' unpacks to {decimal(size)}, over the limit of this machine's {decimal(memory)} of memory. "
            "Save it without compression, and it is read from the disk."
        )


@contextmanager
def large_images_in_turn() -> Iterator[None]:
    """Around the decoding of one image: if it proves large, it waits for any other large one to be done."""
    with ExitStack() as turn:
        turn.callback(_turn.reset, _turn.set(turn))
        yield


@contextmanager
def memory_for(title: object) -> Iterator[None]:
    """Skipping what does not fit would make the data depend on the machine."""
    try:
        yield
    except MemoryError:
        raise UserError(
            f"'{title}' is too large to read in the memory that is free. Shrink or remove it, or allow more memory."
        ) from None
