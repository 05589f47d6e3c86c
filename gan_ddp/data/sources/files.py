"""Files in a folder or an archive, labelled by a file beside them or by their subfolders."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from statistics import mode

import numpy as np

from gan_ddp.data.cells.columns import Cells
from gan_ddp.data.images.axes import Axes, channels_last, guess_axes, read_array
from gan_ddp.data.images.decoding import HEIC_SUFFIXES, IMAGE_SUFFIXES, RawImage, require_heic
from gan_ddp.data.limits import UnusableFile
from gan_ddp.data.sources.containers import ARCHIVE_SUFFIXES, Container, without_shared_folders
from gan_ddp.data.sources.labels.files import LabelFiles, is_label_file
from gan_ddp.data.sources.source import Labels, Source
from gan_ddp.data.sources.splits import (
    ALL,
    HELD_OUT,
    SPLIT_OF,
    TRAINABLE,
    choose_split,
    split_in,
    splits_by_path,
    usual_spelling,
)
from gan_ddp.errors import UserError

_SOURCE_SUFFIXES = (*ARCHIVE_SUFFIXES, ".npy", ".npz", ".parquet")
_FOREIGN_SUFFIXES = (
    *(".7z", ".rar", ".gz", ".zst", ".h5", ".hdf5", ".mdb", ".tfrecord", ".tfrecords", ".arrow"),
    *(".dcm", ".nii", ".fits", ".exr", ".czi", ".nd2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl"),
)


@dataclass(frozen=True)
class Wanted:
    """Which files of a container are items."""

    suffixes: tuple[str, ...] = IMAGE_SUFFIXES
    pattern: str = ""  # That their paths must match.
    follows_arrays: bool = False  # It is a split of a set whose samples are `.npy` files.

    def __call__(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes) and (not self.pattern or bool(re.search(self.pattern, name)))


ANY_IMAGE = Wanted()


class Files(Source):
    def __init__(
        self,
        container: Container,
        label_column: str | None = None,
        labels: bool = True,
        split: str | None = None,
        encoding: str | None = None,
        wanted: Wanted = ANY_IMAGE,
    ) -> None:
        self._container = container
        images = sorted(filter(wanted, container.names))
        if not images and wanted.suffixes != IMAGE_SUFFIXES:
            raise UserError(f"Found no {', '.join(wanted.suffixes)} file in '{container.path}'.")
        if not images:
            raise UserError(f"Found no images in '{container.path}'. {_advice(container)}")

        def of_split(splits: Sequence[str | None]) -> tuple[list[str], list[str]]:
            places, notes = choose_split(splits, split, container.path)
            self.other_splits = (
                sorted({*filter(None, splits)} - {splits[places[0]]}) if len(places) < len(images) else []
            )
            return [images[place] for place in places], notes

        by_path = splits_by_path(images)
        self._names, notes = of_split(by_path) if any(by_path) else (images, [])
        self._label_files = partial(LabelFiles, container, images, encoding=encoding)
        files = self._label_files(self._names if labels else [], label_column)
        if not any(by_path):
            self._names, notes = of_split(files.splits() or _only_split(images, split))
        if any(name.lower().endswith(HEIC_SUFFIXES) for name in self._names):
            require_heic()
        if container.is_stream:
            index_of = {name: index for index, name in enumerate(self._names)}
            self.stream_order = [index_of[name] for name in container.names if name in index_of]
        if labels:
            self.labels, self.label_notes = self._find_labels(files, split == ALL and any(by_path))
        if split is None and not any(by_path):
            notes += _held_out_without_train(self._names)
        self.statements = [] if encoding else files.guesses()
        others = [
            name for name in container.names if may_hold_images(name) and not name.lower().endswith(wanted.suffixes)
        ]
        self.notes = notes + passed_over(others * (wanted.suffixes == IMAGE_SUFFIXES))

    def _find_labels(self, files: LabelFiles, is_merged: bool) -> tuple[Labels, list[str]]:
        if (found := files.labels(self._names)) is not None:
            return found, files.notes
        folders = list(map(self._container.folders, self._names))
        words = set(SPLIT_OF)
        if is_merged:
            words |= {name.lower() for name in set().union(*folders) if split_in(name)[0]}
        found, notes = _labels_from_folders(self._names, folders, words)
        if files.lack_classes and all(map(str.isdecimal, found.class_names)):
            found = Labels()  # Beside such a file, numbered folders only keep the listings short.
        return found, files.notes + notes

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        files = self._label_files(self._names, None, wanted=wanted)
        files.notes.clear()  # They are about classes. Matching the rows adds its own.
        self.label_notes = files.notes
        return files.columns(self._names)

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


class ArrayFiles(Files):
    """A sample in each `.npy` file."""

    def __init__(
        self,
        container: Container,
        label_column: str | None = None,
        labels: bool = True,
        split: str | None = None,
        encoding: str | None = None,
        axes: Axes | None = None,
        wanted: Wanted = ANY_IMAGE,
    ) -> None:
        super().__init__(container, label_column, labels, split, encoding, replace(wanted, suffixes=(".npy",)))
        self.axes = None
        shapes = [shape for shape in self.examples(lambda each: np.asarray(each).shape) if 2 <= len(shape) <= 4] or [
            (1, 1)
        ]
        self.axes = axes or mode(map(guess_axes, shapes))
        self.channels = 3 if "C" in self.axes and shapes[0][0 if self.axes[0] == "C" else -1] > 2 else 1

    def read(self, index: int) -> RawImage:
        values = read_array(self._container.read(self._names[index]))
        if self.axes is None:
            return values
        if values.ndim != len(self.axes):
            raise UnusableFile(f"it has the shape {values.shape}, and the others have the axes {self.axes}")
        return channels_last(values, self.axes)


def reader_for(names: Sequence[str], wanted: Wanted) -> type[Files]:
    """Where images are wanted, arrays will do if they are most of the files. One alone is a stack."""
    arrays = sum(name.lower().endswith(".npy") for name in names)
    are_most = arrays > max(sum(name.lower().endswith(IMAGE_SUFFIXES) for name in names), not wanted.follows_arrays)
    return ArrayFiles if wanted.suffixes == IMAGE_SUFFIXES and are_most else Files


def may_hold_images(name: str) -> bool:
    return name.lower().endswith(_SOURCE_SUFFIXES + _FOREIGN_SUFFIXES) and not is_label_file(name)


def passed_over(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    mend = "To train on them, give only them as the source, in a format that is read."
    return [f"{len(names):,} file(s) that may hold images are not read, such as {', '.join(names[:3])}. {mend}"]


def _advice(container: Container) -> str:
    for name in container.names:
        if name.lower().endswith((*_SOURCE_SUFFIXES, ".gz")):
            return f"To train on '{name}', give that file as the source, unpacking it first if it is in an archive."
    return "Give a folder or an archive of JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or HEIC files."


def _only_split(images: list[str], split: str | None) -> list[str | None]:
    """A folder with no other split beside it is a split only if it is asked for."""
    if split == TRAINABLE:
        folders = (map(usual_spelling, name.split("/")[:-1]) for name in without_shared_folders(images))
        return [next((each for each in above if each in HELD_OUT), None) for above in folders]
    wanted = split and usual_spelling(split)
    named = [wanted is not None and wanted in map(usual_spelling, name.split("/")[:-1]) for name in images]
    return [wanted if is_named else "other" if any(named) else None for is_named in named]


def _held_out_without_train(names: list[str]) -> list[str]:
    parents = sorted({name.rpartition("/")[0] for name in names})
    held_out = [each for each in parents if {*HELD_OUT} & set(map(usual_spelling, each.split("/")))]
    if not 0 < len(held_out) < len(parents):
        return []
    return [f"'{held_out[0]}' is trained on like any other folder. If it is a val or test split, move it away."]


def _labels_from_folders(
    names: list[str], folders: list[list[str]], splits: Collection[str]
) -> tuple[Labels, list[str]]:
    """The first level of folders at which images part ways names the classes, unless it only names splits."""
    parents = list(map(tuple, folders))
    below = {parent: parent for parent in parents}
    while True:
        levels = zip(*below.values(), strict=False)
        shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        below = {parent: parts[shared:] for parent, parts in below.items()}
        if not all(parts and parts[0].lower() in splits for parts in below.values()):
            break
        below = {parent: parts[1:] for parent, parts in below.items()}
    if all(below.values()):
        return Labels.from_values([below[parent][0] for parent in parents]), []
    if len({parts[0] for parts in below.values() if parts}) > 1:
        loose = next(name for name, parent in zip(names, parents, strict=True) if not below[parent])
        return Labels(), [f"Subfolders are not taken as classes, because '{loose}' is in none of them."]
    return Labels(), []
