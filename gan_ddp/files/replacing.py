"""No result destroys a different one: what stands in its place is moved aside."""

import fcntl
import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from gan_ddp import console

REPLACED = ".replaced"  # Hidden, so that it is not read as data along with the folder.


class Replacer:
    """One command's replacements below `root`. They share a new numbered folder, and one warning."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kept_in: Path | None = None

    def replace(self, path: Path, draft: Path) -> None:
        """Put a file or a flat folder at `path`. What is there is moved aside, unless `draft` holds the same."""
        with _taking_turns(path.parent):
            if path.exists() and not _holds_nothing_else(path, draft):
                self._move_aside(path)
            elif path.is_dir():
                shutil.rmtree(path)
            draft.replace(path)

    def _move_aside(self, path: Path) -> None:
        if self._kept_in is None:
            self._kept_in = self._new_folder()
            console.warn(
                f"{path} already exists, and differs. What this command would overwrite is kept in {self._kept_in}."
            )
        kept = self._kept_in / path.relative_to(self._root)
        kept.parent.mkdir(parents=True, exist_ok=True)
        path.rename(kept)

    def _new_folder(self) -> Path:
        (self._root / REPLACED).mkdir(exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := self._root / REPLACED / str(number)).mkdir()
                break
        return folder


def draft_beside(path: Path) -> Path:
    """A hidden name that no other command has, however long the result's is."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, and so leaves no file among the results."""
    with ExitStack() as stack:
        with suppress(OSError):  # Some network file systems lock no folders. Each file is still whole.
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _holds_nothing_else(old: Path, new: Path) -> bool:
    if old.is_dir():
        return all(_holds_nothing_else(file, new / file.name) for file in old.iterdir())
    filecmp.clear_cache()  # It goes by size and time, which two drafts may share.
    return old.stat().st_size == 0 or filecmp.cmp(old, new, shallow=False)
