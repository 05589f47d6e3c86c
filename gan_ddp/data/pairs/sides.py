"""The targets or the inputs of a task, sorted into splits, and the choice of what is held out."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gan_ddp.config.schema import DataConfig
from gan_ddp.data.cache.entries import cache_folder
from gan_ddp.data.cache.frames import CachedFrames, open_frames
from gan_ddp.data.formats.image_files import is_image
from gan_ddp.data.framing import Framing
from gan_ddp.data.origins import Origin, locate
from gan_ddp.data.pairs.layouts import split_beside, splits_of, without_shared_folders
from gan_ddp.data.pairs.user_frames import UserFrames
from gan_ddp.errors import UserError

MOST_HELD_OUT = 300
_HELD_OUT_SPLITS = ("val", "test")  # The first that exists is used.


@dataclass(frozen=True)
class Selection:
    """Some images of one source."""

    title: str
    frames: CachedFrames | UserFrames
    rows: list[int]
    stems: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Iterable[int]) -> "Selection":
        chosen = list(places)
        return replace(self, rows=[self.rows[at] for at in chosen], stems=[self.stems[at] for at in chosen])

    def name(self, place: int) -> str:
        return posixpath.join(self.title, self.frames.names[self.rows[place]])

    def size(self, place: int) -> tuple[int, int] | None:
        return self.frames.size(self.rows[place])


Side = dict[str, Selection]  # By split.
Aligned = list[Selection]  # Targets, and then any inputs, with partners at equal places.


class Division(NamedTuple):
    train: Aligned
    held_out: Aligned | None
    origin: str  # Where the held-out images are from.


def locate_side(source: str, config: DataConfig) -> Origin:
    return locate(config.model_copy(update={"source": source}), cache_folder(config), all_splits=True)


def open_side(config: DataConfig, framing: Framing, pattern: str = "") -> Side:
    """The images of `config.source`, and of the val or test folder beside it."""

    def open_files(source: str, config: DataConfig, framing: Framing) -> CachedFrames:
        return open_frames(locate_side(source, config), config, framing, pattern)

    frames = open_files(config.source, config, framing)
    side = sort_into_splits(config.source, frames)
    for split in _HELD_OUT_SPLITS:
        if len(side) == 1 and (path := split_beside(config.source, split)):
            alike = config.model_copy(update={"value_range": dict(frames.value_ranges) or None})
            beside = open_files(str(path), alike, frames.framing)
            side[split] = _select(str(path), beside, dict(enumerate(beside.names)))
    return side


def sort_into_splits(title: str, frames: CachedFrames | UserFrames) -> Side:
    splits: dict[str, dict[int, str]] = defaultdict(dict)
    for row, (split, path) in enumerate(splits_of(without_shared_folders(frames.names))):
        splits[split][row] = path
    if "train" not in splits:
        raise UserError(
            f"All images of '{title}' are in val or test folders, which are never trained on. "
            "Add a train folder, or give the path of the folder to train on."
        )
    return {split: _select(title, frames, paths) for split, paths in splits.items()}


def _select(title: str, frames: CachedFrames | UserFrames, paths: dict[int, str]) -> Selection:
    """Images that are not files, as in an array, are known by their number."""
    relative = zip(paths, without_shared_folders(list(paths.values())), strict=True)
    stems = [posixpath.splitext(path)[0] if is_image(path) else str(row) for row, path in relative]
    return Selection(title, frames, list(paths), stems)


def divide(sides: list[Side], share: float, align: Callable[[Aligned], Aligned]) -> Division:
    """`align` pairs the sides of one split, and drops what cannot be used."""
    train = align([side["train"] for side in sides])
    for split in _HELD_OUT_SPLITS:
        if all(split in side for side in sides) and len((held_out := align([side[split] for side in sides]))[0]):
            return Division(train, held_out, f"the {split} folder")
    stems = train[0].stems
    count = min(max(round(share * len(stems)), 1), MOST_HELD_OUT, len(stems) - 1)
    if not share or count < 1:
        return Division(train, None, "")
    # By a hash of the stem, so that the share stays much the same when files come and go.
    ranked = sorted(range(len(stems)), key=lambda place: hashlib.sha256(ascii(stems[place]).encode()).digest())
    kept, held = ([part.take(sorted(places)) for part in train] for places in (ranked[count:], ranked[:count]))
    return Division(kept, held, "a fixed share")
