"""The class that a cell of a table names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

Label = int | str | None  # A class's index, its name, or a blank.

INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a\0"))
_OTHER_WIDTH = re.compile("[\uff01-\uffee]+")  # As East Asian keyboards type the same characters.
BLANKS = ("", "n/a", "nan", "null", "#n/a", "#div/0!", "#name?", "#ref!", "#value!")
# "1.000" stays a name: it is one in some countries, and a thousand in others.
_NUMBER = re.compile(r"(?!.*[.,]000$)[+-]?[0-9]{1,18}([.,][0-9]+)?([eE][+-][0-9]{1,2})?")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?")
_MOST_GRADES = 16
_PADDED = re.compile(r"[+-]?0[0-9]")


class NotAClass(Exception):
    """A list of attributes, a pose or a measurement."""


def class_of(value: Any) -> Label:
    """`3`, `"3"`, `3.0`, `[3]` and a one-hot list are the same class."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        return value.index(1)
    if isinstance(value, list | dict) or (isinstance(value, float) and value % 1 > 0):
        raise NotAClass
    text = "" if value is None else str(value)
    text = " ".join(as_it_looks(text).split())
    if text.lower() in BLANKS:
        return None
    is_number = _NUMBER.fullmatch(text) and not _PADDED.match(text)
    if is_number and (number := Decimal(text.replace(",", "."))) == number.to_integral_value():
        return int(number)
    return text


def are_measurements(labels: Sequence[Label]) -> bool:
    """Numbers with fractions. A few that recur, such as the grades 1.5 and 2.5, are classes."""
    known = [label for label in labels if label is not None]
    words = [label for label in set(known) if isinstance(label, str) and not _PADDED.match(label)]
    are_many = len(set(known)) > min(_MOST_GRADES, len(known) - 1)
    return are_many and 2 * sum(bool(_FRACTION.fullmatch(word)) for word in words) > len(words)


def column_key(column: str) -> str:
    """`File Name`, `file-name` and `file_name` are one column."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).casefold())


def split_tags(text: str) -> list[str]:
    return [tag.strip() for tag in re.split(r"[;|,]", text) if tag.strip()]


def one_for_each_set(labels: Sequence[Label]) -> dict[Label, Label]:
    """`red;big` and `big;red` are one class, under the first of its names. It gives that for each of the others."""
    firsts: dict[frozenset[str], str] = {}
    names = sorted(label for label in set(labels) if isinstance(label, str) and not _FRACTION.fullmatch(label))
    found = {name: firsts.setdefault(frozenset(split_tags(name)), name) for name in names if len(split_tags(name)) > 1}
    return {name: first for name, first in found.items() if name != first}


def as_it_looks(text: str) -> str:
    """JSON's escapes can hold what a file cannot: NULs, and halves of characters."""
    text = _OTHER_WIDTH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text.translate(INVISIBLE))
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def merged_spellings(cells: Sequence[Any], labels: Sequence[Label]) -> list[str]:
    """A warning where one number is written in two ways, as `1` and `1.0` may be meant to differ."""
    spellings = defaultdict(set)
    for cell, label in zip(cells, labels, strict=True):
        if isinstance(cell, str) and isinstance(label, int):
            spellings[label].add(cell.strip())
    return [
        f"The labels {' and '.join(map(repr, sorted(texts)))} are the same number, so they are one class."
        for texts in spellings.values()
        if len(texts) > 1
    ][:5]
