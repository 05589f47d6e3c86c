"""Finding each target's input, and leaving out the images that cannot be used."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from gan_ddp.data.views.dividing import MISSING, Aligned, Selection
from gan_ddp.errors import UserError, list_some

_LISTED = 10
_WORD = re.compile(r"[^\W\d_]+|\d+")


def pair_by_stem(targets: Selection, inputs: Selection, scale: int = 1, some: bool = False) -> Aligned:
    """Partners have one stem or, failing that, one stem but for the words that say their side.

    With `some`, a target may lack its input.
    """
    wanted = set(targets.stems)
    if scale > 1:  # DIV2K's partner of 0001 is 0001x4, or 0001x4m for one of its kinds of damage.
        suffix = re.compile(rf"[-_]?x{scale}[a-z]?$", re.IGNORECASE)
        inputs = replace(inputs, stems=[stem if stem in wanted else suffix.sub("", stem) for stem in inputs.stems])
    sides = [targets, inputs]
    if wanted.isdisjoint(inputs.stems):
        bare = [replace(side, stems=stems) for side, stems in zip(sides, _without_side_words(sides), strict=True)]
        sides = sides if set(bare[0].stems).isdisjoint(bare[1].stems) else bare
    _require_partners(sides[0], sides[1], some)
    place_of = {stem: place for place, stem in enumerate(sides[1].stems)}
    order = sorted(range(len(targets)), key=targets.stems.__getitem__)  # Extensions must not change it.
    places = [place_of.get(sides[0].stems[place]) for place in order]
    stand_in = next((place for place, row in enumerate(inputs.rows) if row not in inputs.column.faults), 0)
    partners = inputs.take(stand_in if place is None else place for place in places)
    stems = [MISSING if place is None else inputs.stems[place] for place in places]
    return [targets.take(order), replace(partners, stems=stems)]


def _without_side_words(sides: Sequence[Selection]) -> list[list[str]]:
    """A word says the side if all names there have it, and not all on the other: HR and LR, or low and normal."""
    names = [[[word.lstrip("0") or "0" for word in _WORD.findall(stem.casefold())] for stem in s.stems] for s in sides]
    shared = [reduce(and_, map(Counter, side)) if side else Counter[str]() for side in names]
    for side, own in zip(names, (shared[0] - shared[1], shared[1] - shared[0]), strict=True):
        for words in side:
            words.reverse()  # Such words mostly come last.
            for word in own.elements():
                words.remove(word)
    return [[" ".join(words) for words in side] for side in names]


def _require_partners(targets: Selection, inputs: Selection, some: bool) -> None:
    for side in (targets, inputs):
        if twins := _names(side, {stem for stem, count in Counter(side.stems).items() if count > 1}):
            raise UserError(
                f"{len(twins):,} images share their stem with another, so their partner is ambiguous. "
                f"Keep one file for each stem:{list_some(twins, _LISTED)}"
            )
    lone = {
        "target(s) without an input": [] if some else _names(targets, set(targets.stems) - set(inputs.stems)),
        "input(s) without a target": _names(inputs, set(inputs.stems) - set(targets.stems)),
    }
    if any(lone.values()):
        raise UserError(
            "Some images have no partner. A pair has the same path in data.inputs and data.source, but for the "
            "extension and for words that all names of one side have, such as _HR and _LR. Add, rename or remove files."
            + "".join(f"\n{len(names):,} {kind}:{list_some(names, _LISTED)}" for kind, names in lone.items() if names)
        )


def _names(side: Selection, stems: set[str]) -> list[str]:
    return [side.name(place) for place, stem in enumerate(side.stems) if stem in stems]


def without_faults(parts: Aligned, skipped: list[str]) -> Aligned:
    """A bad file takes its partner with it. Both are named in `skipped`."""
    usable = []
    for place in range(len(parts[0])):
        bad = next((part for part in parts if part.rows[place] in part.column.faults), None)
        if bad is None:
            usable.append(place)
        else:
            partners = {part.name(place) for part in parts} - {bad.name(place)}
            fault = f"{bad.title.rstrip('/')}/{bad.column.faults[bad.rows[place]]}"
            skipped.append(fault + "".join(f" (and its partner {name})" for name in partners))
    return [part.take(usable) for part in parts]


def require_fitting_sizes(targets: Selection, inputs: Selection, scale: int | None, slack: int = 0) -> None:
    """A side that the scale does not divide may be rounded either way. Without a `scale`, any will do."""
    misfits = []
    for place in filter(inputs.has, range(len(targets))):
        large, small = targets.size(place), inputs.size(place)
        if (
            large
            and small
            and not (have_one_shape(large, small) if scale is None else _is_scaled(large, small, scale, slack))
        ):
            misfits.append(
                f"{inputs.name(place)} is {small[1]}x{small[0]}, {targets.name(place)} is {large[1]}x{large[0]}"
            )
    if misfits:
        mends = {None: "Give both of a pair the same proportions", 1: "Give both of a pair one size"}
        mend = mends.get(scale, f"Make each target {scale} times its input's size")
        raise UserError(f"{len(misfits):,} pair(s) differ in shape. {mend}:{list_some(misfits, _LISTED)}")


def _is_scaled(large: Sequence[int], small: Sequence[int], scale: int, slack: int) -> bool:
    return all(abs(a - scale * b) < (slack or scale) for a, b in zip(large, small, strict=True))


def have_one_shape(*sizes: Sequence[int]) -> bool:
    """Whether the smaller is the larger scaled, to within a pixel."""
    (height, width), (full_height, full_width) = sorted(map(tuple, sizes), key=sum)
    return abs(height * full_width - width * full_height) < max(full_height, full_width)
