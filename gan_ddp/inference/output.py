"""Places to write results, checked before the work begins."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from gan_ddp.errors import UserError
from gan_ddp.files.replacing import Replacer, draft_beside


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._replacer = path, Replacer(path)

    @contextmanager
    def file(self, name: str | Path) -> Iterator[BinaryIO]:
        """A file that appears whole or not at all. A different one of that name is kept."""
        path = self.path / name
        if path.is_dir():
            raise UserError(f"Cannot write {path}, which is a folder. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = draft_beside(path)
        try:
            with draft.open("wb") as file:
                yield file
            self._replacer.replace(path, draft)
        finally:
            draft.unlink(missing_ok=True)

    def save_png(self, picture: Image.Image, name: str | Path) -> None:
        with self.file(name) as file:
            picture.save(file, format="PNG")


@contextmanager
def output_folder(folder: Path) -> Iterator[OutputFolder]:
    """Make a folder, and turn a failure to write in it into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield OutputFolder(folder)
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror or error}. Choose another --out.") from error


@contextmanager
def output_file(path: Path, suffixes: Collection[str]) -> Iterator[BinaryIO]:
    """A single result, whose name must say its format."""
    if path.suffix.lower() not in suffixes:
        raise UserError(
            f"Cannot tell a format from the name '{path.name}'. End --out with one of: {', '.join(suffixes)}."
        )
    with output_folder(path.parent) as folder, folder.file(path.name) as file:
        yield file
