"""Inputs that lie among the targets, as in data sets that hold both sides in one folder."""

import posixpath
import re
from collections import defaultdict

from gan_ddp.data.views.dividing import Selection
from gan_ddp.data.views.matching import have_one_shape


def _words(pattern: str) -> re.Pattern[str]:
    """Whole words, but also as in sceneLR, LRBI and LRx4."""
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?:{pattern})(?:(?i:bic|b[id])?(?i:x\d[a-z]?)?)(?![a-z])")


_INPUT = "(?i:bic)?(?i:lr|lq|low[-_ ]?res(?:olution)?|inputs?|degraded)"
_SMALLER = r"(?i:low|small|thumb(?:nail)?s?|half|down(?:sampled|scaled)?|bicubic|unknown|x\d[a-z]?|(?<!\d)\dx)"
_TARGET = "(?i:hr|hq|gt|gtmod\\d*|high[-_ ]?res(?:olution)?|targets?|high|normal|large|full|originals?)"
_IS_INPUT, _IS_SMALLER, _ANY_SIDE = _words(_INPUT), _words(_SMALLER), _words(f"{_INPUT}|{_SMALLER}|{_TARGET}")


def find_inputs(images: Selection) -> set[int]:
    """The places of those whose name says that they are inputs, or that lie under a larger namesake."""
    namesakes = defaultdict(list)
    for place, stem in enumerate(images.stems):
        namesakes[re.sub(r"[\W_]", "", _ANY_SIDE.sub("", posixpath.basename(stem))).casefold()].append(place)
    found = {place for place, stem in enumerate(images.stems) if _IS_INPUT.search(posixpath.dirname(stem))}
    found = found if len(found) < len(images) else set()
    for places in namesakes.values():
        largest = sorted(
            places, key=lambda place: (bool(_IS_INPUT.search(images.stems[place])), -sum(images.size(place) or ()))
        )
        by_folder = {posixpath.dirname(images.stems[place]): place for place in reversed(largest)}
        for place in largest[1:]:
            folder = posixpath.dirname(stem := images.stems[place])
            above = by_folder.get(posixpath.dirname(folder)) if folder else None
            is_named = _IS_INPUT.search(stem) and not _IS_INPUT.search(images.stems[largest[0]])
            if is_named or _is_shrunk(images, place, largest[0] if _IS_SMALLER.search(stem) else above):
                found.add(place)
    return found


def of_scale(targets: Selection, inputs: Selection, scale: int) -> Selection:
    """Where inputs come in several sizes, those that fit a target at that scale."""
    wanted = {tuple(side // scale for side in size) for place in range(len(targets)) if (size := targets.size(place))}
    named = re.compile(rf"(?i)x{scale}(?!\d)|(?<!\d){scale}x")
    by_name = [place for place, stem in enumerate(inputs.stems) if named.search(stem)]
    by_size = [place for place in range(len(inputs)) if inputs.size(place) in wanted]
    return next((inputs.take(found) for found in (by_name, by_size) if len(found) == len(targets)), inputs)


def _is_shrunk(images: Selection, place: int, original: int | None) -> bool:
    small, large = images.size(place), None if original is None else images.size(original)
    return bool(small and large and large[0] >= 1.4 * small[0] and have_one_shape(small, large))
