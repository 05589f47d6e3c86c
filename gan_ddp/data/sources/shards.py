"""The archives in a folder, seen as one container."""

import re
import threading

from gan_ddp.data.sources.containers import Archive, Container, Folder, archive_stem

_MOST_OPEN = 64  # A process may often open no more than 1,024 files.
# As in shard-000017 and part (2). ImageNet's n01440764.tar is a class.
_NUMBERED = re.compile(r"(?<!\d)\d{1,6}\)?$")


class Shards(Container):
    """A member's name begins with its archive's. `beside` are files of the folder itself, such as label files."""

    def __init__(self, folder: Folder, archives: list[str], beside: list[str]) -> None:
        self.path, self._folder = folder.path, folder
        self._archives: dict[str, Archive] = {}
        self._shard_of: dict[str, str] = {}
        for shard in archives:
            self._archives[shard] = archive = Archive(folder.locate(shard))
            archive.close()
            self._shard_of |= {f"{shard}/{name}": shard for name in archive.names}
        self.names = [*beside, *self._shard_of]
        self.is_stream = any(archive.is_stream for archive in self._archives.values())
        self._lock = threading.Lock()
        self._recent: list[str] = []

    def folders(self, name: str) -> list[str]:
        """An archive counts as a folder, unless it is numbered."""
        shard = self._shard_of[name]
        *above, stem = archive_stem(shard).split("/")
        inside = super().folders(name.removeprefix(f"{shard}/"))
        return [*above, *([] if _NUMBERED.search(stem) else [stem]), *(inside[1:] if inside[:1] == [stem] else inside)]

    def _read(self, name: str) -> bytes:
        if (shard := self._shard_of.get(name)) is None:
            return self._folder.read(name)
        with self._lock:
            if shard not in self._recent:
                self._recent.append(shard)
            if len(self._recent) > _MOST_OPEN:
                self._archives[self._recent.pop(0)].close()
            return self._archives[shard].read(name.removeprefix(f"{shard}/"))
