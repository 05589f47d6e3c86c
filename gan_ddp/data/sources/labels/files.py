"""Matching the rows of label files to the images beside them."""

import posixpath
import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gan_ddp.data.cells.columns import NO_ROW, Cells
from gan_ddp.data.cells.values import Label, class_of
from gan_ddp.data.limits import UnusableFile, memory_for
from gan_ddp.data.sources.containers import Container, tidy_name
from gan_ddp.data.sources.labels.tables import Row, Table, parse_table, table_error
from gan_ddp.data.sources.source import Labels
from gan_ddp.errors import list_some

PARQUET_TABLE = "metadata.parquet"
_OTHER_TABLE = re.compile(r"(?i)(label|metadata|annotation|^train\b)[^/]*\.(csv|tsv|json|jsonl|xlsx?|parquet)$")


def is_label_file(name: str) -> bool:
    return posixpath.basename(name).lower() in ("metadata.csv", "metadata.jsonl", "dataset.json", PARQUET_TABLE)


def is_class_file(name: str) -> bool:
    """WebDataset keeps the class of 7.jpg in 7.cls."""
    return name.endswith(".cls")


def is_other_table(name: str) -> bool:
    return _OTHER_TABLE.search(posixpath.basename(name)) is not None and not is_label_file(name)


class LabelFiles:
    """The label files above the images in `used`. Rows are matched to all `images`, so none lands in another split."""

    def __init__(
        self,
        container: Container,
        images: list[str],
        used: list[str],
        label_column: str | None,
        encoding: str | None,
        wanted: Sequence[str] = (),
    ) -> None:
        self._container, self._images = container, images
        self._tables: dict[str, Table] = {}
        above = {folder for name in {posixpath.dirname(image) for image in used} for folder in _and_parents(name)}
        for name in sorted(filter(is_label_file, container.names)):
            if posixpath.dirname(name) in above:
                with memory_for(name):
                    self._tables[name] = parse_table(name, self._read(name), label_column, encoding, wanted)
        self._finder = _ImageFinder(images if self._tables else [])
        self.lack_classes = not all(table.has_classes for table in self._tables.values())
        self.notes = [note for table in self._tables.values() for note in table.notes]

    def guesses(self) -> list[str]:
        """A few labels are little to tell a code page by, so one is shown."""
        for name, table in self._tables.items():
            words = (row.label for row in table.rows if not str(row.label).isascii())
            if not table.encoding.startswith("utf") and (word := next(words, None)):
                found = f"'{name}' is read as {table.encoding}, with names such as '{word}'"
                return [f"Labels   {found} (data.args.encoding sets that)"]
        return []

    def splits(self) -> list[str | None]:
        """That of each image, or nothing where no file has a column of splits."""
        found = {
            self._find(name, row): row.split for name, table in self._tables.items() for row in table.rows if row.split
        }
        return [found.get(image) for image in self._images] if found else []

    def labels(self, used: list[str]) -> Labels | None:
        """None where no file speaks of these images' classes."""
        tables = {name: table.rows for name, table in self._tables.items() if table.has_classes}
        matched = self._classes(tables) if tables else self._class_files(used)
        if not any(image in matched for image in used) and (matched or not tables):
            others = list(filter(is_other_table, self._container.names))
            if others and not self._tables:
                self.notes.append(f"'{others[0]}' is not read. A label file is named metadata.csv or metadata.jsonl.")
            return None
        labels = Labels.from_values([matched.get(image) for image in used])
        self.notes += _likely_typos(labels.class_names)
        return labels

    def columns(self, used: list[str]) -> dict[str, Callable[[], Cells]]:
        """By `column_key`."""
        tables = {name: table.rows for name, table in self._tables.items()}
        keys = {key: None for rows in tables.values() for row in rows for key in row.cells if key}
        return {key: partial(self._cells, tables, used, key) for key in keys}

    def _cells(self, tables: dict[str, list[Row]], used: list[str], key: str) -> Cells:
        matched = self._match(tables, lambda row: row.cells.get(key))
        values = [matched[image].cells.get(key) if image in matched else NO_ROW for image in used]
        return Cells(values, lambda at: matched[used[at]].place)

    def _classes(self, tables: dict[str, list[Row]]) -> dict[str, Label]:
        return {image: row.label for image, row in self._match(tables, lambda row: row.label).items()}

    def _match(self, tables: dict[str, list[Row]], value: Callable[[Row], object]) -> dict[str, Row]:
        """Rows that name one image must agree in their `value`."""
        matched: dict[str, Row] = {}
        strays = []
        for name, rows in tables.items():
            for row in rows:
                if (image := self._find(name, row)) is None:
                    strays.append(f"{row.place}: '{row.file_name}'")
                elif (earlier := matched.setdefault(image, row)) is not row and value(earlier) != value(row):
                    both = (f"{reprlib.repr(value(each))} ({each.place})" for each in (earlier, row))
                    raise table_error(f"'{image}' is both {' and '.join(both)}. Keep one")
        if strays and not matched:
            example = self._images[0]
            raise table_error(f"No row names an image that is there ({strays[0]}). Write names such as '{example}'")
        if strays:
            self.notes.append(f"{len(strays):,} row(s) of labels name no image that is there:{list_some(strays, 5)}")
        return matched

    def _class_files(self, used: list[str]) -> dict[str, Label]:
        names = list(filter(is_class_file, self._container.names))
        image_of = {f"{posixpath.splitext(image)[0]}.cls": image for image in (used if names else [])}
        if 2 * len(names := [name for name in names if name in image_of]) < len(used):  # LaTeX has such files too.
            return {}
        return {image_of[name]: class_of(self._read(name).decode(errors="replace")) for name in names}

    def _find(self, table: str, row: Row) -> str | None:
        return self._finder.find(posixpath.dirname(table), row.file_name)

    def _read(self, name: str) -> bytes:
        try:
            return self._container.read(name)
        except UnusableFile as error:
            raise table_error(f"Cannot read '{name}': {error}. Repair it") from error


def _and_parents(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


class _ImageFinder:
    """Takes a name as written if it can, and a looser reading only where that fits a single image."""

    def __init__(self, images: list[str]) -> None:
        self._images = set(images)
        self._by_stem = _grouped((_stem(image), image) for image in images)

    def find(self, folder: str, written: str) -> str | None:
        name = tidy_name(written)
        if (exact := posixpath.normpath(posixpath.join(folder, name))) in self._images:
            return exact
        loose = f"/{name}".casefold()
        candidates = self._by_stem.get(_stem(name)) or self._by_stem.get(posixpath.basename(loose), [])
        fitting = []
        for image in candidates:
            if not folder or image.startswith(f"{folder}/"):
                path = "/" + image.removeprefix(folder).lstrip("/").casefold()
                # Another case; an absolute path; the folders or the extension left out.
                if loose.endswith(path) or path.endswith(loose) or posixpath.splitext(path)[0].endswith(loose):
                    fitting.append(image)
        return fitting[0] if len(fitting) == 1 else None


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0].casefold()


def _likely_typos(class_names: list[str]) -> list[str]:
    spellings = _grouped((_letters(name), name) for name in class_names)
    notes = [
        f"The labels {' and '.join(map(repr, names))} look alike, but count as different classes."
        for letters, names in spellings.items()
        if len(names) > 1
        and (len(letters) > 1 or letters.isdigit())  # In a set of characters, 'A' and 'a' are meant to differ.
    ]
    words = [name for name in class_names if not name.lstrip("-").isdigit()]
    if 0 < 2 * len(words) < len(class_names):
        notes.append(f"Most labels are numbers, but {words[0]!r} is not, so all of them are taken as names.")
    return notes[:5]


def _letters(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(
        r"(?<![\d.,])0+(?=\d)", "", plain if re.fullmatch(r"[-+\d.,]+", plain) else re.sub(r"[\W_]", "", plain)
    )


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
