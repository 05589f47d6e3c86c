"""The columns that `data.condition` names. Each holds a number, a list of numbers or a set of tags for every item."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gan_ddp.data.cells.numbers import decimal_mark, read_number
from gan_ddp.data.cells.values import BLANKS, as_it_looks, column_key, split_tags
from gan_ddp.errors import UserError, list_some, suggest

NO_ROW = object()  # The cell of an item that its table leaves out.
_MOST_SINGLE_TAGS = 16


class Cells(NamedTuple):
    values: Sequence[Any] | np.ndarray  # One for each item.
    place: Callable[[int], str]  # For messages: "metadata.csv, line 3".


class BadValue(Exception):
    """Why a cell cannot be read."""


@dataclass(frozen=True)
class Column:
    name: str
    length: int = 1  # Of its numbers.
    tags: tuple[str, ...] = ()  # If there are any, it holds a 1 for each that an item has.
    unit: str = ""  # That its numbers may be written with.
    decimal_mark: str | None = "."

    @property
    def entries(self) -> list[str]:
        """A name for each of its places in the vector."""
        numbered = [self.name] if self.length == 1 else [f"{self.name}[{at}]" for at in range(self.length)]
        return [f"{self.name}={tag}" for tag in self.tags] or numbered

    def read(self, cell: Any) -> np.ndarray:
        parts = _parts(cell)
        if self.tags:
            known = [tag.casefold() for tag in self.tags]
            for tag in (tags := _tags(parts)):
                if tag.casefold() not in known:
                    raise BadValue(f"has the unknown tag '{tag}'. {suggest(tag, self.tags).rstrip('.')}")
            return np.isin(known, [tag.casefold() for tag in tags]).astype(np.float32)
        if not len(parts):
            raise BadValue("has no value")
        if len(parts) != self.length:
            raise BadValue(f"has {len(parts):,} value(s), and not {self.length:,}")
        with np.errstate(over="ignore"):
            values = np.array(parts if isinstance(parts, np.ndarray) else [*map(self._number, parts)], np.float32)
        if not np.isfinite(values).all():
            raise BadValue("has no value" if np.isnan(values).any() else "is infinite")
        return values

    def cell(self, values: np.ndarray) -> Any:
        """The inverse of `read`."""
        return [tag for tag, has in zip(self.tags, values, strict=True) if has] if self.tags else values

    def _number(self, part: Any) -> float:
        if _is_missing(part):
            raise BadValue("has no value")
        if (number := read_number(part)) is None:
            raise BadValue(f"is {reprlib.repr(part)}, which is no number")
        if number.unit not in ("", self.unit):
            raise BadValue(f"is {reprlib.repr(part)}, and the column's unit is {self.unit or 'not written'}")
        if (value := number.value(self.decimal_mark)) is None:
            raise BadValue(f"is {reprlib.repr(part)}, which may have decimals or thousands. Write it as 1.5 or 1500")
        return value


def read_condition(names: Sequence[str], columns: Mapping[str, Callable[[], Cells]]) -> tuple[list[Column], np.ndarray]:
    """`columns` are those of the data, by `column_key`."""
    for name in names:
        if column_key(name) not in columns:
            mend = suggest(name, columns) if columns else "Put a metadata.csv with such a column beside the images."
            raise UserError(f"data.condition names '{name}', and the data has no such column. {mend}")
    found, values = zip(*(_read_column(name, columns[column_key(name)]()) for name in names), strict=True)
    return list(found), np.concatenate(values, axis=1)


def _read_column(name: str, cells: Cells) -> tuple[Column, np.ndarray]:
    """What most cells hold decides the kind. The values have a row for each item, which is NaN where it has none."""
    parts = {row: _parts(cell) for row, cell in enumerate(cells.values) if cell is not NO_ROW}
    column, faults = _column_of(name, [each for each in parts.values() if len(each)]), []
    is_category = len(column.tags) > 1 and all(len(each) < 2 for each in parts.values())
    values = np.full((len(cells.values), len(column.entries)), np.nan, np.float32)
    for row, each in parts.items():
        try:
            if is_category and not len(each) and not isinstance(cells.values[row], list):
                raise BadValue("is blank. If that is meant, write a word such as 'none'")
            values[row] = column.read(each)
        except BadValue as fault:
            faults.append(f"{cells.place(row)}: '{name}' {fault}")
    if faults:
        raise UserError(
            f"data.condition needs a value for every sample. Correct or remove {len(faults):,}:{list_some(faults, 10)}"
        )
    return column, values


def _column_of(name: str, cells: list[Any]) -> Column:
    lengths = Counter(map(len, cells))
    length, count = lengths.most_common(1)[0] if cells else (1, 0)
    parts = [part for cell in cells for part in cell[:4] if not _is_missing(part)]
    numbers = [number for part in parts if (number := read_number(part))]
    # Whole numbers in lists of many lengths are the numbers of tags.
    are_ids = 3 * count <= 2 * len(cells) and all(str(part).isdecimal() for part in parts)
    if not parts or (2 * len(numbers) >= len(parts) and not are_ids):
        unit = max(units := Counter(number.unit for number in numbers), key=units.__getitem__, default="")
        return Column(name, length, unit=unit, decimal_mark=decimal_mark(numbers, parts))
    tags = Counter(str(part) for cell in cells for part in cell if not _is_missing(part))
    if len(single := [tag for tag, times in tags.items() if times == 1]) > max(_MOST_SINGLE_TAGS, len(cells) // 2):
        raise UserError(
            f"The column '{name}' holds neither numbers nor tags that recur, but text such as "
            f"{reprlib.repr(single[0])}. Turn it into numbers, or take it out of data.condition."
        )
    spellings = {tag.casefold(): tag for tag in sorted(tags, key=lambda tag: (tags[tag], tag))}  # The commonest wins.
    return Column(name, tags=tuple(spellings[key] for key in sorted(spellings)))


def _parts(cell: Any) -> Any:
    """The numbers or the tags in a cell. A list may be written out, as Python and NumPy print it."""
    if hasattr(cell, "shape"):
        array = np.asarray(cell.numpy(force=True) if hasattr(cell, "numpy") else cell).reshape(-1)
        if array.dtype.kind in "buif":
            return array.astype(np.float64) if array.size > 1 else array.tolist()
        cell = (array.astype(str) if array.dtype.kind == "S" else array).tolist()
    if isinstance(cell, list | tuple | set):
        if all(isinstance(each, float) for each in cell) and len(cell) > 1:
            return np.array(list(cell))
        return [part for each in cell for part in ([None] if each is None else _parts(each))]
    if cell is None or isinstance(cell, int | float):
        return [] if cell is None else [cell]
    text = " ".join(as_it_looks(str(cell)).split())
    if (inner := re.fullmatch(r"\(([^, ]+)\)", text)) and read_number(negative := f"-{inner[1]}"):
        return [negative]  # As spreadsheets write it. A tuple has a comma.
    if is_list := text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = re.sub(r"[][(){}]|(?<!\w)['\"]|['\"](?!\w)", " ", re.sub(r"(['\"]) \1", ",", text))
    elif read_number(text):
        return [text]
    words = re.split(r"[,;| ]+" if is_list else r"[,;|]? |[;|]", text.strip(",;| "))
    return words if all(map(read_number, words)) else split_tags(text)


def _tags(parts: Any) -> list[str]:
    if any(map(_is_missing, parts)):
        raise BadValue("has no value")
    return [*map(str, parts)]


def _is_missing(part: Any) -> bool:
    return part is None or str(part).lower() in (*BLANKS, "?", "-")
