"""What the names of folders say: which split an image is in, and which side of a pair."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gan_ddp.data.decoding import UnusableImage, as_image
from gan_ddp.data.formats.containers import expand_home
from gan_ddp.data.source import Source
from gan_ddp.data.splits import SPELLINGS, SPLIT_OF

_ANY_SPLIT = "|".join(SPLIT_OF)
_TRAIN = re.compile(r"(?<![A-Za-z])(?i:training|train)(?=[ab]$|[^a-z]|$)")  # As in trainA and DIV2K_train_HR.
_USUAL_PAIRS = (
    *(("A", "B"), ("trainA", "trainB"), ("train_A", "train_B"), ("input", "target"), ("inputs", "targets")),
    *(("input", "output"), ("inputs", "outputs"), ("labels", "images"), ("masks", "images"), ("lq", "gt")),
)


def domain_pattern(letter: str) -> str:
    """Matches the paths under trainA, test_A, train/A and the like."""
    return rf"(?i)(^|/)({_ANY_SPLIT})[-_/]?{letter}/"


def has_domains(source: Source) -> bool:
    return all(any(re.search(domain_pattern(side), source.name(row)) for row in range(len(source))) for side in "AB")


def without_shared_folders(paths: Sequence[str]) -> list[str]:
    """An archive often wraps everything in one folder."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return [path[shared:] for path in paths]


def splits_of(paths: Sequence[str]) -> list[tuple[str, str]]:
    """For each path: train, val or test; and the path without the folder that says so."""
    folders = {folder for path in paths for folder in path.split("/")[:-1]}
    # Longer names, such as val2017, count only where there is a train2017.
    named = ["train", *sorted(filter(_TRAIN.search, folders))]
    known = {_TRAIN.sub(word, name).lower(): split for name in named for word, split in SPLIT_OF.items()}

    def split_of(path: str) -> tuple[str, str]:
        parts = path.split("/")
        for place, part in enumerate(parts[:-1]):
            if split := known.get(part.lower()):
                return split, "/".join(parts[:place] + parts[place + 1 :])
        return "train", path

    return list(map(split_of, paths))


def split_beside(source: str, split: str) -> Path | None:
    """For `x/train`, `x/trainA` or `x/train/A`, the same path with val or test in it, if that exists."""
    path = Path(os.path.abspath(expand_home(source)))  # noqa: PTH100  A link is known by its own name.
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


def advice_for_pairs(source: Source, folder: Path | None) -> str:
    """The settings for the layout that a source seems to have, or nothing."""
    for inputs, targets in _usual_pairs_around(folder) if folder else ():
        if inputs.is_dir() and targets.is_dir():
            unpaired = " If they are not pairs, set task.name=cycle." * inputs.name.endswith("A")
            return f" This looks like two folders: set data.inputs={inputs} data.source={targets}.{unpaired}"
    if has_domains(source):
        return " This looks like two unpaired sets: set task.name=cycle."
    with suppress(UnusableImage):
        width, height = as_image(source.in_bytes(source.read(0))).size
        if width >= 2 * height and width % 2 == 0:
            return (
                f" Its first image is {width}x{height}, which looks like a pair: set data.side_by_side=input_left "
                "if the input is the left half, or else input_right."
            )
    return ""


def _usual_pairs_around(folder: Path) -> list[tuple[Path, Path]]:
    inside = [(root / first, root / second) for root in (folder, folder / "train") for first, second in _USUAL_PAIRS]
    return inside + [(folder.parent / pair[0], folder.parent / pair[1]) for pair in _USUAL_PAIRS if folder.name in pair]
