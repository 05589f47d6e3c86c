"""Places to write results, checked before the work begins."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gan_ddp.errors import UserError
from gan_ddp.runs.checkpoint_file import atomic_write


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Make a folder, and turn a failure to write in it into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror or error}. Choose another --out.") from error


@contextmanager
def output_file(path: Path, suffixes: Collection[str]) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, and whose name must say its format."""
    if path.suffix not in suffixes:
        raise UserError(
            f"Cannot tell a format from the name '{path.name}'. End --out with one of: {', '.join(suffixes)}."
        )
    with output_folder(path.parent), atomic_write(path) as file:
        yield file
