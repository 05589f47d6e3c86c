"""Image files in a folder or an archive, labelled by a file beside them or by their subfolders."""

from itertools import takewhile

from gan_ddp.data.decoding import HEIC_SUFFIXES, IMAGE_SUFFIXES, RawImage, require_heic
from gan_ddp.data.formats.containers import Container
from gan_ddp.data.labels.files import labels_from_files
from gan_ddp.data.source import Labels, Source
from gan_ddp.errors import UserError

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


class ImageFiles(Source):
    def __init__(self, container: Container, label_column: str | None = None, labels: bool = True) -> None:
        self._container = container
        self._names = sorted(filter(is_image, container.names))
        if not self._names:
            raise UserError(f"Found no images in '{container.path}'. {_advice(container)}")
        if any(name.lower().endswith(HEIC_SUFFIXES) for name in self._names):
            require_heic()
        if container.is_stream:
            index_of = {name: index for index, name in enumerate(self._names)}
            self.stream_order = [index_of[name] for name in container.names if name in index_of]
        if labels:
            found, notes = labels_from_files(container, self._names, label_column)
            self.labels, more_notes = _labels_from_folders(self._names) if found is None else (found, [])
            self.notes = notes + more_notes

    def __len__(self) -> int:
        return len(self._names)

    def read(self, index: int) -> RawImage:
        return self._container.read(self._names[index])

    def name(self, index: int) -> str:
        return self._names[index]

    def require_random_access(self) -> None:
        if self._container.is_stream:
            raise UserError(
                f"data.cache=false cannot jump around in the compressed '{self._container.path}'. "
                "Unpack it, use a zip or a plain tar, or turn the cache on."
            )


def _advice(container: Container) -> str:
    for name in container.names:
        if name.lower().endswith((".zip", ".tar", ".gz", ".tgz", ".npy", ".npz", ".parquet")):
            return f"To train on '{name}', set data.source to that file, unpacking it first if it is in an archive."
    return "Set data.source to a folder or an archive of JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or HEIC files."


def _labels_from_folders(names: list[str]) -> tuple[Labels, list[str]]:
    """The first level of folders at which images part ways names the classes, unless it only names splits."""
    parents = [name.rpartition("/")[0] for name in names]
    below = {parent: parent.split("/") if parent else [] for parent in set(parents)}
    while True:
        levels = zip(*below.values(), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        below = {parent: parts[shared:] for parent, parts in below.items()}
        if not all(parts and parts[0].lower() in _SPLITS for parts in below.values()):
            break
        below = {parent: parts[1:] for parent, parts in below.items()}
    if all(below.values()):
        return Labels.from_values([below[parent][0] for parent in parents]), []
    if len({parts[0] for parts in below.values() if parts}) > 1:
        loose = next(name for name, parent in zip(names, parents, strict=True) if not below[parent])
        return Labels(), [f"Subfolders are not taken as classes, because '{loose}' is in none of them."]
    return Labels(), []
