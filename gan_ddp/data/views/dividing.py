"""The targets or the inputs of a task, sorted into splits."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.images.levels import require_channels
from gan_ddp.data.sources.containers import expand_home, without_shared_folders
from gan_ddp.data.sources.splits import ALL, HELD_OUT, split_beside
from gan_ddp.data.store.cache import cache_folder, open_store
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.data.store.scanning import Preparation
from gan_ddp.data.store.store import Store
from gan_ddp.data.views.user_columns import UserColumn
from gan_ddp.errors import UserError

MISSING = "/"  # No stem is that.


@dataclass(frozen=True)
class Selection:
    """Some images of one source."""

    title: str
    column: Store | UserColumn
    rows: list[int]
    stems: list[str]

    @classmethod
    def of(cls, title: str, column: Store | UserColumn) -> "Selection":
        rows = list(range(len(column.names)))
        return cls(title, column, rows, stems_of(column.names, rows))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Iterable[int]) -> "Selection":
        chosen = list(places)
        return replace(self, rows=[self.rows[at] for at in chosen], stems=[self.stems[at] for at in chosen])

    def has(self, place: int) -> bool:
        """False where another image only stands in for a partner that is missing."""
        return self.stems[place] != MISSING

    def anew(self) -> "Selection":
        """With stems that leave out the folders that all of these images share."""
        return replace(self, stems=stems_of(self.column.names, self.rows))

    def name(self, place: int) -> str:
        return posixpath.join(self.title, self.column.names[self.rows[place]])

    def size(self, place: int) -> tuple[int, ...] | None:
        return self.column.size(self.rows[place])


Side = dict[str, Callable[[], Selection]]  # By split. Only those that are used are decoded.
Aligned = list[Selection]  # Targets, and then any inputs, with partners at equal places.


class Splits(NamedTuple):
    train: Aligned
    held_out: Aligned | None = None
    name: str = ""  # Of that split.


def stems_of(names: Sequence[str], rows: Sequence[int]) -> list[str]:
    """Items that are not files, as in an array, are known by their number."""
    parts = map(posixpath.splitext, without_shared_folders([names[row] for row in rows]))
    return [stem if suffix[1:].isalnum() else str(row) for row, (stem, suffix) in zip(rows, parts, strict=True)]


def require_one_shape(store: Store, rows: np.ndarray, shape: tuple[int, ...]) -> None:
    stored = (*shape[1:], shape[0], 0, 0, 0)[:4]
    for row in rows[(store.index.records["shape"][rows] != stored).any(axis=1)][:1].tolist():
        *size, channels = store.index.shape(row)
        raise UserError(f"'{store.names[row]}' has the shape {(channels, *size)}, and the task takes {shape}.")


def held_out_stores(request: Request, config: DataConfig, train: Store) -> dict[str, tuple[str, Callable[[], Store]]]:
    """The val and test splits, in the source or else beside it, each with its source. They are prepared as `train`."""

    def open_split(request: Request) -> tuple[str, Callable[[], Store]]:
        wanted = replace(request.wanted, follows_arrays=train.index.axes is not None)
        alike = replace(request, value_range=dict(train.value_ranges) or None, wanted=wanted)
        return request.source, lambda: open_store(locate(alike, cache_folder(config)), config, train.preparation)

    if request.args.get("split") in (*HELD_OUT, *[ALL] * (not request.holds_out)):  # It is trained on.
        return {}
    if inside := [split for split in HELD_OUT if split in train.index.other_splits]:
        return {split: open_split(request.of_split(split)) for split in inside}
    paths = {split: path for split in HELD_OUT if (path := split_beside(expand_home(request.source), split))}
    return {split: open_split(replace(request, source=str(path))) for split, path in paths.items()}


def open_side(request: Request, config: DataConfig, preparation: Preparation, channels: int | None = None) -> Side:
    request = replace(
        request, labelled=False, holds_out=True, wanted=replace(request.wanted, suffixes=preparation.suffixes)
    )
    train = open_store(origin := locate(request, cache_folder(config)), config, preparation)
    if channels and channels != train.bands:
        require_channels(channels, train.bands)
        train = open_store(origin, config, replace(preparation, bands=0)) if train.bands else train

    def select(title: str, open_split: Callable[[], Store]) -> Selection:
        return Selection.of(title, open_split())

    stores = {"train": (request.source, lambda: train), **held_out_stores(request, config, train)}
    return {split: cache(partial(select, *found)) for split, found in stores.items()}


def find_splits(sides: list[Side], align: Callable[[Aligned], Aligned]) -> Splits:
    """`align` pairs the sides of one split, and drops what cannot be used."""
    train = align([side["train"]() for side in sides])
    for split in HELD_OUT:
        if all(split in side for side in sides) and all(held_out := align([side[split]() for side in sides])):
            return Splits(train, held_out, split)
    return Splits(train)
