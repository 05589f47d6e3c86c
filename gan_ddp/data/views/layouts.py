"""What the names of folders say about the side of a pair that an image is on."""

import re
from pathlib import Path

from gan_ddp.data.sources.source import Source
from gan_ddp.data.sources.splits import SPLIT_OF

_ANY_SPLIT = "|".join(SPLIT_OF)
_USUAL_PAIRS = (
    *(("A", "B"), ("trainA", "trainB"), ("train_A", "train_B"), ("input", "target"), ("inputs", "targets")),
    *(("input", "output"), ("inputs", "outputs"), ("labels", "images"), ("masks", "images"), ("lq", "gt")),
)


def domain_pattern(letter: str) -> str:
    """Matches the paths under trainA, test_A, train/A and the like."""
    return rf"(?i)(^|/)({_ANY_SPLIT})[-_/]?{letter}/"


def has_domains(source: Source) -> bool:
    return all(any(re.search(domain_pattern(side), source.name(row)) for row in range(len(source))) for side in "AB")


def advice_for_pairs(source: Source, folder: Path | None) -> str:
    """The settings for the layout that a source seems to have, or nothing."""
    for inputs, targets in _usual_pairs_around(folder) if folder else ():
        if inputs.is_dir() and targets.is_dir():
            unpaired = " If they are not pairs, set task.name=cycle." * inputs.name.endswith("A")
            return f" This looks like two folders: set data.inputs={inputs} data.source={targets}.{unpaired}"
    if has_domains(source):
        return " This looks like two unpaired sets: set task.name=cycle."
    height, width = source.first_size() or (1, 1)
    if width >= 2 * height and width % 2 == 0:
        return (
            f" Its first image is {width}x{height}, which looks like a pair: set data.side_by_side=input_left "
            "if the input is the left half, or else input_right."
        )
    return ""


def _usual_pairs_around(folder: Path) -> list[tuple[Path, Path]]:
    inside = [(root / first, root / second) for root in (folder, folder / "train") for first, second in _USUAL_PAIRS]
    return inside + [(folder.parent / pair[0], folder.parent / pair[1]) for pair in _USUAL_PAIRS if folder.name in pair]
