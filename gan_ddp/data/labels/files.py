"""Matching the rows of label files to the images beside them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from gan_ddp.data.cache.scanning import list_some
from gan_ddp.data.decoding import UnusableImage
from gan_ddp.data.formats.containers import Container, tidy_name
from gan_ddp.data.labels.tables import NoClasses, Row, read_table, table_error
from gan_ddp.data.source import Labels


def is_label_file(name: str) -> bool:
    return posixpath.basename(name).lower() in ("metadata.csv", "metadata.jsonl", "dataset.json")


def labels_from_files(
    container: Container, images: list[str], label_column: str | None
) -> tuple[Labels | None, list[str]]:
    """The labels of `images`, or None where no file speaks of classes; and what is worth a warning."""
    tables, notes = {}, []
    for name in sorted(filter(is_label_file, container.names)):
        try:
            tables[name] = read_table(name, container.read(name), label_column)
        except NoClasses as reason:
            notes.append(str(reason))
        except UnusableImage as error:
            raise table_error(f"Cannot read '{name}': {error}. Repair it") from error
    if not tables:
        return None, notes

    finder = _ImageFinder(images)
    matched: dict[str, Row] = {}
    strays = []
    for name, rows in tables.items():
        for row in rows:
            image = finder.find(posixpath.dirname(name), row.file_name)
            if image is None:
                strays.append(f"{row.place}: '{row.file_name}'")
            elif (earlier := matched.setdefault(image, row)).label != row.label:
                raise table_error(
                    f"'{image}' is both {earlier.label!r} ({earlier.place}) and {row.label!r} ({row.place}). Keep one"
                )
    if strays and not matched:
        raise table_error(f"No row names an image that is there ({strays[0]}). Write names such as '{images[0]}'")
    if strays:
        notes.append(f"{len(strays):,} row(s) of labels name no image that is there:{list_some(strays, 5)}")
    labels = Labels.from_values([matched[image].label if image in matched else None for image in images])
    return labels, notes + _likely_typos(labels.class_names)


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
    spellings = _grouped((re.sub(r"[\W_]", "", name.casefold()), name) for name in class_names)
    notes = [
        f"The labels {' and '.join(map(repr, names))} look alike, but count as different classes."
        for letters, names in spellings.items()
        if len(names) > 1 and len(letters) > 1  # In a set of characters, 'A' and 'a' are meant to differ.
    ]
    words = [name for name in class_names if not name.lstrip("-").isdigit()]
    if 0 < 2 * len(words) < len(class_names):
        notes.append(f"Most labels are numbers, but {words[0]!r} is not, so all of them are taken as names.")
    return notes[:5]


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
