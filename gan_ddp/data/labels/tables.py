"""`metadata.csv`, `metadata.jsonl` and StyleGAN's `dataset.json`, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import chardet

from gan_ddp.errors import UserError, suggest

_FILE_COLUMNS = ("filename", "file", "path", "filepath", "image", "imagepath", "imagefilename")
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "category")
_BLANKS = ("", "n/a", "nan", "null", "#n/a", "#div/0!", "#name?", "#ref!", "#value!")
# "1.000" stays a name: it is one in some countries, and a thousand in others.
_NUMBER = re.compile(r"(?!.*[.,]000$)[+-]?[0-9]{1,18}([.,][0-9]+)?([eE][+-][0-9]{1,2})?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a\0"))
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel's plain "CSV" on Windows. A few labels are little evidence, and most further pages make Western files misread.
# ISO 8859-10 does the opposite: without it, chardet takes some files with one accented name for Cyrillic.
_CODE_PAGES = ("cp1252", "iso8859-10", "cp1251", "gb18030")


class Row(NamedTuple):
    place: str  # For messages: "metadata.csv, line 3".
    file_name: str
    label: int | str | None


class NoClasses(Exception):
    """A table is sound but holds something other than classes, such as captions."""


def read_table(name: str, content: bytes, label_column: str | None) -> list[Row]:
    text = _decode_text(name, content)
    if name.lower().endswith(".csv"):
        records = list(_csv_records(name, text))
    elif name.lower().endswith(".jsonl"):
        records = list(_jsonl_records(name, text))
    else:
        return _stylegan_rows(name, text)
    if not records:
        raise table_error(f"'{name}' has no rows. Add one for each image")
    columns = {column for _, record in records for column in record}
    file_key = next((key for key in _FILE_COLUMNS if key in columns), None)
    label_key = _key(label_column) if label_column else next((key for key in _LABEL_COLUMNS if key in columns), None)
    if file_key is None:
        raise table_error(f"'{name}' has no file_name field. Add one")
    if label_key is None:
        raise NoClasses(f"'{name}' has no label column. data.args.label_column names another.")
    if label_key not in columns:
        raise UserError(f"'{name}' has no column '{label_column}'. {suggest(label_key, columns - {''})}")
    return [Row(at, _clean(str(row.get(file_key) or "")), _label(at, row.get(label_key))) for at, row in records]


def table_error(cause_and_mend: str) -> UserError:
    return UserError(f"{cause_and_mend}, or set data.args.labels=false to ignore labels.")


def _decode_text(name: str, content: bytes) -> str:
    content = content.removesuffix(b"\x1a")  # DOS's end-of-file mark makes a short file look binary.
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False
    )
    try:
        text = content.decode(found["encoding"] or "utf-8")
    except UnicodeError:
        raise table_error(f"Cannot tell the text encoding of '{name}'. Save it as UTF-8") from None
    return text.translate(_INVISIBLE).replace("\r\n", "\n").replace("\r", "\n")


def _key(column: str) -> str:
    """`File Name`, `file-name` and `file_name` are one column."""
    return re.sub(r"[\W_]", "", column.casefold())


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip()


def _csv_records(name: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The header is the first line that, with some separator, names the file column. Titles may stand above it."""
    lines = text.split("\n")
    headers = (
        (number, separator, [_key(cell) for cell in line.split(separator)])
        for number, line in enumerate(lines[:50])
        for separator in sorted(",;\t|", key=line.count, reverse=True)
    )
    found = next((header for header in headers if set(header[2]) & set(_FILE_COLUMNS)), None)
    if found is None:
        raise table_error(f"'{name}' has no header. Begin it with the line file_name,label")
    start, separator, _ = found
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, skipinitialspace=True)
    try:
        columns = [_key(cell) for cell in next(reader)]
        if twice := [key for key in (*_FILE_COLUMNS, *_LABEL_COLUMNS) if columns.count(key) > 1]:
            raise table_error(f"'{name}' has two '{twice[0]}' columns. Remove one")
        for cells in reader:
            place = f"{name}, line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise table_error(f"{place} has more cells than the header. Quote any that contains '{separator}'")
            if any(cell.strip() for cell in cells) and [_key(cell) for cell in cells] != columns:
                yield place, dict.fromkeys(columns) | dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise table_error(f"{name}, line {start + reader.line_num}: {error}. Check its quotes") from error


def _jsonl_records(name: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects one after another, however they are spread over lines. One list of them will do too."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    offset, line = 0, 1
    while (start := gap.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", offset, start)
        try:
            value, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _json_error(name, error) from error
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise table_error(f'{name}, line {line} is not an object. Write {{"file_name": ..., "label": ...}}')
            yield f"{name}, line {line}", {_key(key): cell for key, cell in record.items()}
        line += text.count("\n", start, offset)


def _stylegan_rows(name: str, text: str) -> list[Row]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise _json_error(name, error) from error
    fields = {_key(key): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "labels" not in fields:
        raise NoClasses(f"'{name}' has no \"labels\" entry, so it is not used.")
    pairs = list(fields["labels"].items()) if isinstance(fields["labels"], dict) else fields["labels"] or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise table_error(f'The "labels" of \'{name}\' are not a list of ["file name", label] pairs. Write them so')
    places = (f"{name}, entry {number}" for number in range(1, len(pairs) + 1))
    return [Row(at, _clean(str(file)), _label(at, label)) for at, (file, label) in zip(places, pairs, strict=True)]


def _json_error(name: str, error: json.JSONDecodeError) -> UserError:
    return table_error(f"{name}, line {error.lineno} is not valid JSON: {error.msg}. Correct it")


def _label(place: str, value: Any) -> int | str | None:
    """`3`, `"3"`, `3.0`, `[3]` and a one-hot list are the same class."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        return value.index(1)
    if isinstance(value, list | dict) or (isinstance(value, float) and value % 1 > 0):
        raise NoClasses(f"The label in {place} is a list or a fraction, not a class, so labels are not used.")
    text = "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).split())
    if text.lower() in _BLANKS:
        return None
    if _NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == number.to_integral_value():
        return int(number)
    return text
