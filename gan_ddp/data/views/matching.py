"""Finding each target's input, and leaving out the images that cannot be used."""

import re
from collections import Counter
from dataclasses import replace

from gan_ddp.data.views.dividing import Aligned, Selection
from gan_ddp.errors import UserError, list_some

_LISTED = 10


def pair_by_stem(targets: Selection, inputs: Selection, scale: int = 1) -> Aligned:
    wanted = set(targets.stems)
    if scale > 1:  # DIV2K's partner of 0001 is 0001x4, or 0001x4m for one of its kinds of damage.
        suffix = re.compile(rf"[-_]?x{scale}[a-z]?$", re.IGNORECASE)
        inputs = replace(inputs, stems=[stem if stem in wanted else suffix.sub("", stem) for stem in inputs.stems])
    for side in (targets, inputs):
        if twins := _names(side, {stem for stem, count in Counter(side.stems).items() if count > 1}):
            raise UserError(
                f"{len(twins):,} images share their stem with another, so their partner is ambiguous. "
                f"Keep one file for each stem:{list_some(twins, _LISTED)}"
            )
    place_of = {stem: place for place, stem in enumerate(inputs.stems)}
    lone = {
        "target(s) without an input": _names(targets, wanted - place_of.keys()),
        "input(s) without a target": _names(inputs, place_of.keys() - wanted),
    }
    if any(lone.values()):
        raise UserError(
            "Some images have no partner. A pair has the same path in data.inputs and data.source, but for the "
            "extension. Add, rename or remove files."
            + "".join(f"\n{len(names):,} {kind}:{list_some(names, _LISTED)}" for kind, names in lone.items() if names)
        )
    order = sorted(range(len(targets)), key=targets.stems.__getitem__)  # Extensions must not change it.
    return [targets.take(order), inputs.take(place_of[targets.stems[place]] for place in order)]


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


def require_fitting_sizes(targets: Selection, inputs: Selection, scale: int = 1) -> None:
    """A side that the scale does not divide may be rounded either way."""
    misfits = []
    for place in range(len(targets)):
        large, small = targets.size(place), inputs.size(place)
        if large and small and any(abs(a - scale * b) >= scale for a, b in zip(large, small, strict=True)):
            misfits.append(
                f"{inputs.name(place)} is {small[1]}x{small[0]}, {targets.name(place)} is {large[1]}x{large[0]}"
            )
    if misfits:
        mend = "Give both of a pair one size" if scale == 1 else f"Make each target {scale} times its input's size"
        raise UserError(f"{len(misfits):,} pair(s) differ in shape. {mend}:{list_some(misfits, _LISTED)}")
