"""Parquet files with a column of encoded images, as Hugging Face stores them."""

import bisect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp.data.cells.columns import Cells
from gan_ddp.data.images.decoding import RawImage
from gan_ddp.data.limits import UnusableFile, check_count
from gan_ddp.data.sources.parquet_files import class_names, open_parquet, read_columns, reading_parquet, unpacked_bytes
from gan_ddp.data.sources.source import Labels, Source
from gan_ddp.data.sources.splits import ALL, SPLIT_COLUMNS, choose_split, split_in, splits_in_column, usual_spelling
from gan_ddp.errors import UserError, listing, require_extra, suggest

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category")
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 64, 2**26


class ParquetImages(Source):
    def __init__(
        self,
        paths: list[Path],
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        labels: bool = True,
    ) -> None:
        require_extra("pyarrow", "parquet", "Reading Parquet files")
        self._paths, split_column = sorted(paths), None
        if len(set(_splits_by_name(self._paths))) == 1:
            split_column = _named(open_parquet(self._paths[0]).schema_arrow, SPLIT_COLUMNS, but=label_column)
        if split_column is None:
            by_file = dict(zip(self._paths, _splits_by_name(self._paths), strict=True))
            self._paths = _files_of_split(self._paths, split)
            self.other_splits = sorted({*filter(None, by_file.values())} - {by_file[path] for path in self._paths})
        schema = open_parquet(self._paths[0]).schema_arrow
        self._column = _choose_column(schema, image_column, next(iter(_image_columns(schema)), None), "image_column")
        if self._column not in _image_columns(schema):
            raise UserError(
                f"'{self._paths[0]}' has no column of encoded images among: {listing(schema.names)}. "
                "Store each image file's bytes in a binary column, and name it in data.args.image_column."
            )
        label_column = (
            _choose_column(schema, label_column, _named(schema, _LABEL_COLUMNS), "label_column") if labels else None
        )

        self._groups: list[tuple[Path, int, int]] = []  # With the number of rows to read at once.
        self._starts = [0]  # The index of each row group's first image, and then the count of all.
        values: list[tuple[list[Any], list[str]]] = []  # Each file's labels and class names.
        splits: list[Any] = []
        for path in self._paths:
            file = self._add_groups(path, label_column, split_column)
            cells = read_columns(path, file, [name for name in (label_column, split_column) if name])
            values.append((cells.get(label_column or "", []), class_names(file, label_column)))
            splits += cells.get(split_column or "", [])
        if not self._starts[-1]:
            raise UserError(f"'{self._paths[0]}' has no rows. Choose a file with images in it.")
        self._rows: Sequence[int] = range(self._starts[-1])
        self.notes: list[str] = []
        if any(by_row := splits_in_column(splits)):
            self._rows, self.notes = choose_split(by_row, split, self._paths[0])
            self.other_splits = sorted({*filter(None, by_row)} - {by_row[row] for row in self._rows})
        elif split_column:
            _files_of_split(self._paths, split)  # It refuses a split that is not there.
        self._set_labels(values, label_column)
        if len(folders := sorted({path.parent for path in self._paths})) > 1 and split != ALL:
            both = f"'{folders[0]}' and '{folders[1]}'"
            self.notes.append(f"Parquet files of {len(folders)} folders are used together, among them {both}.")
        self.stream_order = range(len(self))
        self._lock = threading.Lock()
        self._cells: Iterator[Any] = iter(())
        self._next_row = self._group_end = 0

    def _add_groups(self, path: Path, *other_columns: str | None) -> Any:
        file = open_parquet(path)
        if missing := {self._column, *other_columns} - {None, *file.schema_arrow.names}:
            raise UserError(f"'{path}' lacks the column '{missing.pop()}' of the other files. Move it away.")
        for group in range(file.num_row_groups):
            rows, size = file.metadata.row_group(group).num_rows, unpacked_bytes(path, file, group, [str(self._column)])
            self._groups.append((path, group, max(1, min(_ROWS_AT_ONCE, rows * _BYTES_AT_ONCE // max(size, 1)))))
            self._starts.append(self._starts[-1] + rows)
        check_count(self._starts[-1], path.parent)
        return file

    def _set_labels(self, files: list[tuple[list[Any], list[str]]], column: str | None) -> None:
        if not all(isinstance(value, int | str | None) for values, _ in files for value in values):
            self.label_notes = [
                f"The column '{column}' holds no classes. data.condition={column} trains on it as vectors."
            ]
            return
        # Numbers mean what their own file says, so files that disagree are joined by name.
        agree = all(names == files[0][1] for _, names in files)
        known: list[int | str | None] = []
        for values, names in files:
            name_of: dict[Any, Any] = {-1: None, **({} if agree else dict(enumerate(names)))}  # -1: withheld.
            known += [name_of.get(value, int(value) if isinstance(value, bool) else value) for value in values]
        if known:
            self.labels = Labels.from_values([known[row] for row in self._rows], files[0][1] if agree else ())

    def columns(self, wanted: Sequence[str]) -> Mapping[str, Callable[[], Cells]]:
        names = open_parquet(self._paths[0]).schema_arrow.names
        return {name: partial(self._cells_of, name) for name in names if name != self._column}

    def _cells_of(self, column: str) -> Cells:
        values: list[Any] = []
        for path in self._paths:
            file = open_parquet(path)
            names = dict(enumerate(class_names(file, column)))
            cells = read_columns(path, file, [column]).get(column, [None] * file.metadata.num_rows)
            values += [[names.get(cell)] for cell in cells] if names else cells
        return Cells([values[row] for row in self._rows], self.name)

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> RawImage:
        row = self._rows[index]
        with self._lock:
            if not self._next_row <= row < self._group_end:
                group = self._group_of(row)
                self._cells = self._read_group(*self._groups[group])
                self._next_row, self._group_end = self._starts[group : group + 2]
            while self._next_row <= row:
                cell = next(self._cells, None)
                self._next_row += 1
        value = None if cell is None else cell.as_py()
        content = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(content, bytes):
            raise UnusableFile("the row holds no image bytes")
        return content

    def name(self, index: int) -> str:
        path, group, _ = self._groups[position := self._group_of(self._rows[index])]
        return f"{path.name}, row {self._rows[index] - self._starts[position - group]}"

    def _group_of(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row) - 1

    def _read_group(self, path: Path, group: int, rows_at_once: int) -> Iterator[Any]:
        with reading_parquet(path):
            for batch in open_parquet(path).iter_batches(rows_at_once, [group], [self._column], use_threads=False):
                yield from batch.column(0)


def _splits_by_name(paths: list[Path]) -> list[str | None]:
    """As in `train-00000-of-00002.parquet`, `partial-train/0000.parquet` and `split=test/part-0.parquet`."""
    root = os.path.commonpath([path.parent for path in paths])

    def split_of(path: Path) -> str | None:
        # Hugging Face names a shard after its split, whatever that is called.
        shard = re.fullmatch(r"(.+)-\d+-of-\d+(-\w+)?", path.stem)
        named = (split_in(part)[0] for part in reversed(path.relative_to(root).parts))
        return next(filter(None, named), shard and shard[1].lower())

    found = list(map(split_of, paths))
    return [split or "other" for split in found] if "train" in found else found


def _files_of_split(paths: list[Path], wanted: str | None) -> list[Path]:
    splits = _splits_by_name(paths)
    if wanted is not None and usual_spelling(wanted) not in (ALL, *splits):  # A name of the data set's own.
        return _named_after(paths, wanted)
    return [paths[place] for place in choose_split(splits, wanted, os.path.commonpath(paths))[0]]


def _named_after(paths: list[Path], name: str) -> list[Path]:
    def belongs(path: Path) -> bool:
        in_file_name = re.search(rf"(^|[-_.]){re.escape(name)}[-_.\d]", path.name, re.IGNORECASE)
        return in_file_name is not None or path.parent.name.lower() == name.lower()

    if not (chosen := list(filter(belongs, paths))):
        raise UserError(f"No Parquet file is named after data.args.split '{name}'. The first is '{paths[0].name}'.")
    return chosen


def _image_columns(schema: Any) -> list[str]:
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    names = [field.name for field in schema if holds_images(field.type)]
    return sorted(names, key=lambda name: name.lower() not in ("image", "img"))


def _named(schema: Any, usual: Sequence[str], but: str | None = None) -> str | None:
    return next((name for wanted in usual for name in schema.names if name.lower() == wanted and name != but), None)


def _choose_column(schema: Any, given: str | None, usual: str | None, argument: str) -> str | None:
    if given is not None and given not in schema.names:
        raise UserError(f"'data.args.{argument}' is '{given}', which is no column. {suggest(given, schema.names)}")
    return given or usual
