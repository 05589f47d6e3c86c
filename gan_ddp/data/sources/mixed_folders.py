"""What to read of a folder. A data set's repository holds a preview too, and a photo folder may hold a table."""

from collections.abc import Callable

from gan_ddp.data.sources.containers import ARCHIVE_SUFFIXES, Folder
from gan_ddp.data.sources.files import ArrayFiles, Files, Wanted, may_hold_images, passed_over, reader_for
from gan_ddp.data.sources.idx import is_idx, open_idx
from gan_ddp.data.sources.labels.files import PARQUET_TABLE, is_class_file, is_label_file, is_other_table
from gan_ddp.data.sources.parquet import ParquetImages
from gan_ddp.data.sources.shards import Shards
from gan_ddp.data.sources.source import Source
from gan_ddp.errors import UserError

_MOST_PREVIEWS = 10


class Bulk:
    """The kind of file that takes up the most bytes. Archives must also hold more images than lie unpacked."""

    def __init__(self, folder: Folder, wanted: Wanted) -> None:
        self._of_files = reader_for(folder.names, wanted)
        self._folder, self._wanted = folder, Wanted((".npy",) if self._of_files is ArrayFiles else wanted.suffixes)
        names, self._images = folder.names, list(filter(self._wanted, folder.names))
        parquet = [name for name in names if name.lower().endswith(".parquet")]
        if self._images:
            parquet = [name for name in parquet if not is_label_file(name)]
        tables = {name for name in names if is_label_file(name) and not name.lower().endswith(PARQUET_TABLE)}
        kinds: dict[Callable[..., Source], list[str]] = {
            Files: [name for name in names if self._wanted(name) or name in tables],
            ParquetImages: parquet,
            open_idx: list(filter(is_idx, names)),
        }
        self._reader, self._names = max(kinds.items(), key=lambda kind: self._size(kind[1]))
        self._archives = [name for name in names if name.lower().endswith(ARCHIVE_SUFFIXES)]

    def state(self) -> str:
        """Of all files that bear on the images, their labels or the warnings, which are cached too."""
        kinds = (self._wanted, is_idx, is_label_file, is_class_file, is_other_table, may_hold_images)
        bearing = [name for name in self._folder.names if any(is_kind(name) for is_kind in kinds)]
        return self._folder.state(bearing)

    def choose(self) -> tuple[Callable[..., Source], object, list[str]]:
        """A reader, what to give it, and warnings. This may list the archives, so it waits for the cache to miss."""
        if self._size(self._archives) > self._size(self._names) and (shards := self._shards()):
            return self._of_files, shards, self._beside(self._archives)
        if self._reader is Files:
            return self._of_files, self._folder, []
        return self._reader, [self._folder.locate(name) for name in self._names], self._beside(self._names)

    def _size(self, names: list[str]) -> int:
        return sum(map(self._folder.size, names))

    def _shards(self) -> Shards | None:
        try:
            shards = Shards(self._folder, self._archives, list(filter(is_label_file, self._folder.names)))
        except UserError:
            if len(self._images) > _MOST_PREVIEWS or self._reader is not Files:
                return None  # A warning names them.
            raise
        return shards if sum(map(self._wanted, shards.names)) > len(self._images) else None

    def _beside(self, used: list[str]) -> list[str]:
        others = set(filter(may_hold_images, self._folder.names)) - set(used)
        return passed_over(sorted(others) + (self._images if len(self._images) > 1 else []))
