"""`metadata.csv`, `.jsonl`, `.parquet` and StyleGAN's `dataset.json`, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import chardet

from gan_ddp.data.cells.values import (
    INVISIBLE,
    Label,
    NotAClass,
    are_measurements,
    class_of,
    column_key,
    merged_spellings,
    one_for_each_set,
)
from gan_ddp.data.images.decoding import IMAGE_SUFFIXES
from gan_ddp.data.sources.parquet_files import open_parquet, read_columns
from gan_ddp.data.sources.splits import SPLIT_COLUMNS, splits_in_column
from gan_ddp.errors import UserError, first_line, suggest

_FILE_COLUMNS = ("filename", "file", "path", "filepath", "image", "imagepath", "imagefilename")
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "category")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel's plain "CSV" on Windows. A few labels are little evidence, and most further pages make Western files misread.
# The ISO pages do the opposite: without them, chardet takes some files with one accented name for another script.
_CODE_PAGES = ("cp1252", "iso8859-1", "iso8859-10", "cp1251", "gb18030")

_Record = tuple[str, dict[str, Any]]  # A place, and its cells by column.


class Row(NamedTuple):
    place: str  # For messages: "metadata.csv, line 3".
    file_name: str
    label: Label
    split: str | None
    cells: dict[str, Any]  # By `column_key`.


class Table(NamedTuple):
    rows: list[Row]
    has_classes: bool  # A sound table may hold something else, such as captions.
    notes: list[str]
    encoding: str = "utf-8"


def parse_table(
    name: str, content: bytes, label_column: str | None, encoding: str | None = None, wanted: Sequence[str] = ()
) -> Table:
    """`wanted` are further columns that will be read."""
    if name.lower().endswith(".parquet"):
        try:
            return _table(name, _parquet_records(name, content, [label_column or "label", *wanted]), label_column)
        except ImportError:
            return Table([], False, [f"'{name}' is not read, as that needs the 'parquet' extra."])
    text, encoding = _decode_text(name, content, encoding)
    return _parse_text(name, text, label_column, wanted)._replace(encoding="utf-8" if text.isascii() else encoding)


def _parse_text(name: str, text: str, label_column: str | None, wanted: Sequence[str]) -> Table:
    if name.lower().endswith(".csv"):
        return _table(name, list(_csv_records(name, text, wanted)), label_column)
    if name.lower().endswith(".jsonl"):
        return _table(name, list(_jsonl_records(name, text)), label_column)
    if (records := _stylegan_records(name, text)) is None:
        return Table([], False, [f"'{name}' has no \"labels\" entry, so it is not used."])
    return _table(name, records, None) if records else Table([], True, [])


def table_error(cause_and_mend: str) -> UserError:
    return UserError(f"{cause_and_mend}, or set data.args.labels=false to ignore labels.")


def _table(name: str, records: list[_Record], label_column: str | None) -> Table:
    if not records:
        raise table_error(f"'{name}' has no rows. Add one for each image")
    columns = {column for _, record in records for column in record}

    def first_of(keys: Sequence[str]) -> str | None:
        return next((key for key in keys if key in columns), None)

    def column(key: str | None) -> list[Any]:
        return [None if key is None else record.get(key) for _, record in records]

    label_key = column_key(label_column) if label_column else first_of(_LABEL_COLUMNS)
    if first_of(_FILE_COLUMNS) is None:
        raise table_error(f"'{name}' has no file_name field. Add one")
    if label_key is not None and label_key not in columns:
        raise UserError(f"'{name}' has no column '{label_column}'. {suggest(label_key, columns - {''})}")
    splits = splits_in_column(column(first_of([key for key in SPLIT_COLUMNS if key != label_key])))
    rows = [
        Row(place, _clean("" if file is None else str(file)), None, split, record)
        for (place, record), file, split in zip(records, column(first_of(_FILE_COLUMNS)), splits, strict=True)
    ]
    if label_key is None:
        return Table(rows, False, [f"'{name}' has no label column. data.args.label_column names another."])
    labelled, as_vectors = [], f"data.condition={label_key} trains on them as vectors."
    for row, cell in zip(rows, cells := column(label_key), strict=True):
        try:
            labelled.append(row._replace(label=class_of(cell)))
        except NotAClass:
            note = f"The label in {row.place} is a list or a fraction, not a class. {as_vectors}"
            return Table(rows, False, [note])
    labels = [row.label for row in labelled]
    if label_column is None and are_measurements(labels):
        note = f"The labels in '{name}' are fractions. {as_vectors} data.args.label_column makes them classes."
        return Table(rows, False, [note])
    notes, same = merged_spellings(cells, labels), one_for_each_set(labels)
    for other, first in list(same.items())[:1]:
        outcome = "one class" if label_column is None else "two classes"
        notes.append(f"The labels {first!r} and {other!r} have the same tags, and are {outcome}. {as_vectors}")
    if label_column is None:
        labelled = [row._replace(label=same.get(row.label, row.label)) for row in labelled]
    return Table(labelled, True, notes)


def _decode_text(name: str, content: bytes, encoding: str | None) -> tuple[str, str]:
    content = content.removesuffix(b"\x1a")  # DOS's end-of-file mark makes a short file look binary.
    options: dict[str, Any] = {"max_bytes": len(content) + 1, "compat_names": False, "prefer_superset": True}
    encoding = encoding or chardet.detect(content, include_encodings=_UNICODE + _CODE_PAGES, **options)["encoding"]
    try:
        text = content.decode(encoding := encoding or "utf-8")
    except UnicodeError:
        raise table_error(f"Cannot read '{name}' as {encoding} text. Save it as UTF-8") from None
    except LookupError:
        raise UserError(f"Unknown data.args.encoding '{encoding}'. Give one such as cp1251, gbk or utf-8.") from None
    return text.translate(INVISIBLE).replace("\r\n", "\n").replace("\r", "\n"), encoding


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip()


def _csv_records(name: str, text: str, wanted: Sequence[str]) -> Iterator[_Record]:
    """The header is the first line that, with some separator, names the file column. Titles may stand above it."""
    lines = text.split("\n")
    headers = (
        (number, separator, [column_key(cell) for cell in line.split(separator)])
        for number, line in enumerate(lines[:50])
        for separator in sorted(",;\t|", key=line.count, reverse=True)
    )
    found = next((header for header in headers if set(header[2]) & set(_FILE_COLUMNS)), None)
    if found is None:
        raise table_error(f"'{name}' has no header. Begin it with the line file_name,label")
    start, separator, _ = found
    rows = _csv_rows(name, lines, start, separator)
    columns = [column_key(cell) for cell in next(rows)[1]]
    if twice := [key for key in (*_FILE_COLUMNS, *_LABEL_COLUMNS, *map(column_key, wanted)) if columns.count(key) > 1]:
        raise table_error(f"'{name}' has two '{twice[0]}' columns. Remove one")
    for place, cells in rows:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise table_error(f"{place} has more cells than the header. Quote any that contains '{separator}'")
        if any(cell.strip() for cell in cells) and [column_key(cell) for cell in cells] != columns:
            yield place, dict.fromkeys(columns) | dict(zip(columns, cells, strict=False))


def _csv_rows(name: str, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    """A quoted cell may span lines, but not to the end of the file, nor over what look like rows of their own."""
    reader = csv.reader((f"{line}\n" for line in [*lines[start:], ""]), delimiter=separator, skipinitialspace=True)
    first = start  # The index of the row's first line.
    header: list[str] = []
    fault = "a quote is opened and never closed"
    try:
        for cells in reader:
            end, header = start + reader.line_num, header or [column_key(cell) for cell in cells]
            later = lines[first + 1 : end]
            if end > first + 1 and (end > len(lines) or _swallows(cells, later, header, separator)):
                break
            yield f"{name}, line {first + 1}", cells
            first = end
        else:
            return
    except csv.Error as error:  # In a long file, an open quote meets the limit on a cell's size first.
        fault = fault if start + reader.line_num > first + 1 else str(error)
    raise table_error(f"{name}, line {first + 1}: {fault}. Check its quotes")


def _swallows(cells: list[str], later_lines: list[str], header: list[str], separator: str) -> bool:
    for key, cell in zip(header, cells, strict=False):
        rest = cell.strip().partition("\n")[2]
        if rest and (key in _FILE_COLUMNS or (key in _LABEL_COLUMNS and separator in rest)):
            return True
    place = next((place for place, key in enumerate(header) if key in _FILE_COLUMNS), 0)
    names = (cell.strip('" ') for line in later_lines for cell in line.split(separator)[place : place + 1])
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in names)


def _jsonl_records(name: str, text: str) -> Iterator[_Record]:
    """Objects one after another, however they are spread over lines. One list of them will do too."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    offset, line = 0, 1
    while (start := gap.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", offset, start)
        with _reading_json(name):
            value, offset = decoder.raw_decode(text, start)
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise table_error(f'{name}, line {line} is not an object. Write {{"file_name": ..., "label": ...}}')
            yield f"{name}, line {line}", {column_key(key): cell for key, cell in record.items()}
        line += text.count("\n", start, offset)


def _stylegan_records(name: str, text: str) -> list[_Record] | None:
    with _reading_json(name):
        document = json.loads(text)
    fields = {column_key(key): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "labels" not in fields:
        return None
    pairs = list(fields["labels"].items()) if isinstance(fields["labels"], dict) else fields["labels"] or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise table_error(f'The "labels" of \'{name}\' are not a list of ["file name", label] pairs. Write them so')
    return [(f"{name}, entry {at}", {"file": file, "label": label}) for at, (file, label) in enumerate(pairs, 1)]


@contextmanager
def _reading_json(name: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise table_error(f"{name}, line {error.lineno} is not valid JSON: {error.msg}. Correct it") from error
    except (RecursionError, ValueError) as error:  # Lists nested a thousand deep, or numbers of thousands of digits.
        raise table_error(f"Cannot read '{name}' as JSON: {first_line(error)}. Correct it") from error


def _parquet_records(name: str, content: bytes, wanted: Sequence[str]) -> list[_Record]:
    file = open_parquet(name, io.BytesIO(content))
    keys, names = {*_FILE_COLUMNS, *_LABEL_COLUMNS, *SPLIT_COLUMNS, *map(column_key, wanted)}, file.schema_arrow.names
    found = read_columns(name, file, [column for column in names if column_key(column) in keys])
    found = dict.fromkeys(names, [None] * file.metadata.num_rows) | found  # For the names that a message offers.
    return [
        (f"{name}, row {row + 1}", {column_key(column): cells[row] for column, cells in found.items()})
        for row in range(file.metadata.num_rows)
    ]
