"""The targets or the inputs of a task, sorted into splits, and the choice of what is held out."""

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.sources.containers import expand_home, without_shared_folders
from gan_ddp.data.sources.splits import ALL, HELD_OUT, split_beside
from gan_ddp.data.store.cache import cache_folder, open_store
from gan_ddp.data.store.origins import Request, locate
from gan_ddp.data.store.scanning import Preparation
from gan_ddp.data.store.store import Store
from gan_ddp.data.views.user_columns import UserColumn

MOST_HELD_OUT = 300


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

    def name(self, place: int) -> str:
        return posixpath.join(self.title, self.column.names[self.rows[place]])

    def size(self, place: int) -> tuple[int, ...] | None:
        return self.column.size(self.rows[place])


Side = dict[str, Callable[[], Selection]]  # By split. Only those that are used are decoded.
Aligned = list[Selection]  # Targets, and then any inputs, with partners at equal places.


class Division(NamedTuple):
    train: Aligned
    held_out: Aligned | None
    origin: str  # Where the held-out images are from.


def stems_of(names: Sequence[str], rows: Sequence[int]) -> list[str]:
    """Items that are not files, as in an array, are known by their number."""
    parts = map(posixpath.splitext, without_shared_folders([names[row] for row in rows]))
    return [stem if suffix else str(row) for row, (stem, suffix) in zip(rows, parts, strict=True)]


def held_out_stores(request: Request, config: DataConfig, train: Store) -> dict[str, Callable[[], Store]]:
    """The val and test splits, in the source or else beside it. They are prepared as the train split was."""

    def open_split(request: Request) -> Store:
        alike = replace(request, value_range=dict(train.value_ranges) or None)
        return open_store(locate(alike, cache_folder(config)), config, train.preparation)

    if request.args.get("split") in (*HELD_OUT, *[ALL] * (not request.holds_out)):  # It is trained on.
        return {}
    if inside := [split for split in HELD_OUT if split in train.index.other_splits]:
        return {split: partial(open_split, request.of_split(split)) for split in inside}
    paths = {split: path for split in HELD_OUT if (path := split_beside(expand_home(request.source), split))}
    return {split: partial(open_split, replace(request, source=str(path))) for split, path in paths.items()}


def open_side(request: Request, config: DataConfig, preparation: Preparation) -> Side:
    request = replace(
        request, labelled=False, holds_out=True, wanted=replace(request.wanted, suffixes=preparation.suffixes)
    )
    train = open_store(locate(request, cache_folder(config)), config, preparation)

    def select(split: str, open_split: Callable[[], Store]) -> Selection:
        beside = split not in ("train", *train.index.other_splits) and split_beside(expand_home(request.source), split)
        return Selection.of(str(beside or request.source), open_split())

    stores = {"train": lambda: train, **held_out_stores(request, config, train)}
    return {split: cache(partial(select, split, open_split)) for split, open_split in stores.items()}


def divide(sides: list[Side], share: float, align: Callable[[Aligned], Aligned]) -> Division:
    """`align` pairs the sides of one split, and drops what cannot be used."""
    train = align([side["train"]() for side in sides])
    for split in HELD_OUT:
        if all(split in side for side in sides) and len((held_out := align([side[split]() for side in sides]))[0]):
            return Division(train, held_out, f"the {split} folder")
    kept, held = choose_share(train[0].stems, share)
    if not held:
        return Division(train, None, "")
    return Division([part.take(kept) for part in train], [part.take(held) for part in train], "a fixed share")


def choose_share(stems: Sequence[str], share: float) -> tuple[list[int], list[int]]:
    """The places of those to train on, and of those to hold out."""
    count = max(min(max(round(share * len(stems)), 1), MOST_HELD_OUT, len(stems) - 1), 0) if share else 0
    # By a hash of the stem, so that the share stays much the same when files come and go.
    ranked = sorted(range(len(stems)), key=lambda place: hashlib.sha256(ascii(stems[place]).encode()).digest())
    return sorted(ranked[count:]), sorted(ranked[:count])
