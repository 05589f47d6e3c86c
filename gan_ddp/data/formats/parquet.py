"""Parquet files with a column of encoded images, as Hugging Face stores them."""

import bisect
import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gan_ddp.data.decoding import RawImage, UnusableImage
from gan_ddp.data.source import Labels, Source
from gan_ddp.errors import UserError, require_extra, suggest

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category")
_ROWS_AT_ONCE = 64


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
        self._paths = _files_of_split(sorted(paths), split)
        schema = _open(self._paths[0]).schema_arrow
        self._column = _choose_column(schema, image_column, _image_columns(schema), "image_column")
        if self._column not in _image_columns(schema):
            raise UserError(
                f"'{self._paths[0]}' has no column of encoded images among: {', '.join(schema.names)}. "
                "Store each image file's bytes in a binary column, and name it in data.args.image_column."
            )
        usual = [name for wanted in _LABEL_COLUMNS for name in schema.names if name.lower() == wanted]
        label_column = _choose_column(schema, label_column, usual, "label_column") if labels else None

        self._groups: list[tuple[Path, int]] = []
        self._starts = [0]  # The index of each row group's first image, and then the count of all.
        values: list[Any] = []
        for path in self._paths:
            file = _open(path)
            if missing := {self._column, label_column} - {None, *file.schema_arrow.names}:
                raise UserError(f"'{path}' lacks the column '{missing.pop()}' of the other files. Move it away.")
            for group in range(file.num_row_groups):
                self._groups.append((path, group))
                self._starts.append(self._starts[-1] + file.metadata.row_group(group).num_rows)
            if label_column is not None:
                values += file.read([label_column]).column(0).to_pylist()
        if not len(self):
            raise UserError(f"'{self._paths[0]}' has no rows. Choose a file with images in it.")
        if all(isinstance(value, int | str | None) for value in values):
            # Hugging Face writes -1 where a label is withheld.
            known = [None if value == -1 else int(value) if isinstance(value, bool) else value for value in values]
            self.labels = Labels.from_values(known, _class_names(schema, label_column))
        else:
            self.notes = [f"The column '{label_column}' holds neither whole numbers nor names, so it is not used."]
        self.stream_order = range(len(self))
        self._lock = threading.Lock()
        self._cells: Iterator[Any] = iter(())
        self._next_index = self._group_end = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> RawImage:
        with self._lock:
            if not self._next_index <= index < self._group_end:
                group = self._group_of(index)
                self._cells = self._read_group(*self._groups[group])
                self._next_index, self._group_end = self._starts[group : group + 2]
            while self._next_index <= index:
                cell = next(self._cells)
                self._next_index += 1
        value = cell.as_py()
        content = value.get("bytes") if isinstance(value, dict) else value
        if content is None:
            raise UnusableImage("the row holds no image bytes")
        return content

    def name(self, index: int) -> str:
        path, group = self._groups[position := self._group_of(index)]
        return f"{path.name}, row {index - self._starts[position - group]}"

    def _group_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    def _read_group(self, path: Path, group: int) -> Iterator[Any]:
        try:
            for batch in _open(path).iter_batches(_ROWS_AT_ONCE, [group], [self._column], use_threads=False):
                yield from batch.column(0)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from error


def _open(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    try:
        return ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read '{path}' as Parquet: {str(error).strip().rstrip('.')}. Fetch it again.")


def _files_of_split(paths: list[Path], split: str | None) -> list[Path]:
    """Splits are named as in `train-00000-of-00002.parquet` or `train/0000.parquet`."""

    def belongs(path: Path) -> bool:
        name = split or "train"
        in_file_name = re.search(rf"(^|[-_.]){re.escape(name)}[-_.\d]", path.name, re.IGNORECASE)
        return in_file_name is not None or path.parent.name.lower() == name.lower()

    chosen = list(filter(belongs, paths))
    if split is not None and not chosen:
        raise UserError(f"No Parquet file is named after data.args.split '{split}'. The first is '{paths[0].name}'.")
    return chosen or paths


def _image_columns(schema: Any) -> list[str]:
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    names = [field.name for field in schema if holds_images(field.type)]
    return sorted(names, key=lambda name: name.lower() not in ("image", "img"))


def _choose_column(schema: Any, given: str | None, usual: list[str], argument: str) -> str | None:
    if given is not None and given not in schema.names:
        raise UserError(f"'data.args.{argument}' is '{given}', which is no column. {suggest(given, schema.names)}")
    return given or next(iter(usual), None)


def _class_names(schema: Any, column: str | None) -> list[str]:
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError, ValueError):
        return []
