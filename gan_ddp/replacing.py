"""No result destroys a different one: what stands in its place is moved aside."""

import filecmp
from contextlib import suppress
from itertools import count
from pathlib import Path

from gan_ddp import console

REPLACED = ".replaced"  # Hidden, so that it is not read as data along with the folder.


class Replacer:
    """One command's replacements below `root`. They share a new numbered folder, and one warning."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kept_in: Path | None = None

    def make_way(self, path: Path, draft: Path) -> None:
        """Move the file or flat folder at `path` aside, unless `draft` holds the same."""
        if not path.exists() or _holds_nothing_else(path, draft):
            return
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


def _holds_nothing_else(old: Path, new: Path) -> bool:
    if old.is_dir():
        return all(_holds_nothing_else(file, new / file.name) for file in old.iterdir())
    filecmp.clear_cache()  # It goes by size and time, which two drafts may share.
    return old.stat().st_size == 0 or filecmp.cmp(old, new, shallow=False)
