"""Which images are in the train, val and test splits, as far as names say."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from gan_ddp.errors import UserError, suggest

ALL = "all"
TRAINABLE = "not held out"  # What a task asks for that will hold the val or test split out.
HELD_OUT = ("val", "test")  # The first that exists is used.
SPELLINGS = {
    "train": ("training", "train"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
SPLIT_OF = {word: split for split, words in SPELLINGS.items() for word in words}
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
# As in trainA, train2017, seg_train, TrainImages and trainset.
_WORD = re.compile(rf"(?<![A-Za-z])((?i:{'|'.join(SPLIT_OF)}))(?=(?:[ab]|set|data|images)?(?:[^a-z]|$))")
_TRAIN = re.compile(r"(?<![A-Za-z])(?i:training|train)(?=[ab]$|[^a-z]|$)")
_LOOSE = "outside the splits"


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, and its other letters."""
    found = _WORD.search(name)
    return found and SPLIT_OF[found[1].lower()], re.sub(r"[\W\d_]", "", _WORD.sub("", name, 1).lower())


def usual_spelling(split: str) -> str:
    word = unicodedata.normalize("NFKC", split).lower().strip()
    return SPLIT_OF.get(word.rstrip(".,;"), word)


def splits_in_column(cells: Sequence[object]) -> list[str | None]:
    """A column called `set` may hold anything, so it counts only if it says train or test, and varies."""
    found = [usual_spelling(cell) or None if isinstance(cell, str) else None for cell in cells]
    return found if len(distinct := set(found)) > 1 and distinct & {"train", "test"} else [None] * len(cells)


def splits_by_path(paths: Sequence[str]) -> list[str | None]:
    """Names count as splits where they stand side by side and are otherwise alike, so `bullet_train` is a class."""
    folders: dict[str, set[str]] = defaultdict(set)
    files: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        parent, _, name = path.rpartition("/")
        files[parent].append(name)
    for folder in files:
        while folder:
            folder, _, name = folder.rpartition("/")
            folders[folder].add(name)
    divided = {parent: stems for parent, names in folders.items() if (stems := _stems_of_splits(names, 0.25))}
    by_file_name = {parent for parent, names in files.items() if _stems_of_splits(names, 0.9)}
    known = set().union(*divided.values())

    @cache
    def of_folder(folder: str) -> str | None:
        parts = folder.split("/")
        for depth, name in enumerate(parts):
            if name and (stems := divided.get("/".join(parts[:depth]))):
                split, stem = split_in(name)
                return split if split and stem in stems else name.lower()
        if folder in divided:
            return _LOOSE
        # A class may lack its other splits.
        return next((split for split, stem in map(split_in, reversed(parts)) if split and stem in known), None)

    return [
        of_folder(folder) or (split_in(name)[0] if folder in by_file_name else None)
        for folder, _, name in (path.rpartition("/") for path in paths)
    ]


def _stems_of_splits(names: Collection[str], least_share: float) -> set[str]:
    splits = defaultdict(list)
    for split, stem in map(split_in, filter(_WORD.search, names)):
        splits[stem].append(split)
    stems = {stem for stem, found in splits.items() if len(set(found)) > 1}
    return stems if sum(len(splits[stem]) for stem in stems) >= least_share * len(names) else set()


def choose_split(splits: Sequence[str | None], wanted: str | None, title: object) -> tuple[list[int], list[str]]:
    """The places of the wanted split's items, and a warning about the rest. What is in no split is for training."""
    counts, name = (
        Counter(split or "train" for split in splits),
        "train" if wanted in (None, TRAINABLE) else usual_spelling(wanted or ""),
    )
    if name == ALL or (wanted in (None, TRAINABLE) and len(counts) == 1):
        return list(range(len(splits))), []
    if name not in counts:
        choices = suggest(name, [*counts.keys() - {_LOOSE}, ALL])
        raise UserError(f"'{title}' has no {name} split. Set data.args.split to another. {choices}")
    others = ", ".join(f"{split} ({count:,})" for split, count in sorted(counts.items()) if split != name)
    note = f"Only the {name} split is used. Left out: {others}. data.args.split chooses another, or '{ALL}'."
    places = [place for place, split in enumerate(splits) if (split or "train") == name]
    return places, [note] if others and wanted is None else []


def split_beside(source: Path, split: str) -> Path | None:
    """For `x/train`, `x/trainA` or `x/train/A`, the same path with val or test in it, if that exists."""
    path = Path(os.path.abspath(source))  # noqa: PTH100  A link is known by its own name.
    for named in (path, path.parent):
        if path.exists() and _TRAIN.search(named.name):
            with suppress(OSError):
                beside = {entry.name.lower(): entry for entry in named.parent.iterdir()}
                for word in SPELLINGS[split]:
                    other = beside.get(_TRAIN.sub(word, named.name).lower())
                    if other and (found := other / path.relative_to(named)).exists() and _has_content(found):
                        return found
    return None


def _has_content(path: Path) -> bool:
    return path.is_file() or any(not entry.name.startswith(".") for entry in path.iterdir())
