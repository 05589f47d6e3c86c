"""Which kind of source `data.source` names, found out without reading its images."""

import hashlib
import inspect
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp.config.registry import check_arguments
from gan_ddp.config.schema import DataConfig, ValueRange
from gan_ddp.data.cache.prepared import MANIFEST, PreparedImages, PreparedSource
from gan_ddp.data.depth.scale import Scale
from gan_ddp.data.formats.arrays import open_npy, open_npz
from gan_ddp.data.formats.containers import Archive, Folder, expand_home, file_state, is_tar
from gan_ddp.data.formats.idx import is_idx
from gan_ddp.data.formats.image_files import ImageFiles, is_image
from gan_ddp.data.formats.mixed_folders import Bulk
from gan_ddp.data.formats.parquet import ParquetImages
from gan_ddp.data.formats.torchvision_sets import TorchvisionImages
from gan_ddp.data.labels.files import is_label_file
from gan_ddp.data.limits import memory_for
from gan_ddp.data.source import Source
from gan_ddp.data.splits import ALL
from gan_ddp.errors import UserError, suggest

_BUILTIN = {"builtin:fashion": Path(__file__).parent / "assets" / "fashion.npz"}


@dataclass(frozen=True)
class Origin:
    """Enough about a source to find it in the cache, and the way to open it if it is not there."""

    name: str
    state: str  # Changes whenever the source's files do.
    reader: Callable[[], Source]
    folder: Path | None = None  # The user's folder, which nothing may be written into.
    value_range: ValueRange | None = None
    all_splits: bool = False  # The caller sorts folders into splits itself.

    def open(self) -> Source:
        with memory_for(self.name):
            source = self.reader()
        if not isinstance(source, PreparedSource):
            source.scale = Scale(self.value_range)
        return source


def locate(config: DataConfig, cache: Path, all_splits: bool = False) -> Origin:
    origin = _locate(config.source, config.args, cache, all_splits)
    return replace(origin, value_range=config.value_range, all_splits=all_splits)


def _locate(source: str, args: Mapping[str, Any], cache: Path, all_splits: bool) -> Origin:
    if source.startswith("builtin:"):
        if source not in _BUILTIN:
            raise UserError(f"Unknown data.source '{source}'. {suggest(source, _BUILTIN)}")
        state = hashlib.sha256(_BUILTIN[source].read_bytes()).hexdigest()[:16]  # The same in every installation.
        return Origin(source, state, _bind(open_npz, _BUILTIN[source], args))
    if source.startswith("torchvision:"):
        return _locate_torchvision(source, args, cache)
    path = expand_home(source)
    try:
        if path.is_dir():
            return _locate_folder(path.resolve(), args, all_splits)
        if path.is_file():
            return _locate_file(
                path.parent.resolve() / path.name, args, all_splits
            )  # A link's target may have no suffix.
    except OSError as error:
        raise UserError(f"Cannot read data.source '{source}': {error.strerror}. Make it readable.") from error
    raise UserError(f"data.source '{source}' does not exist. {_advice_for_missing(path)}")


def _arguments(reader: Callable[..., Source], args: Mapping[str, Any], all_splits: bool) -> dict[str, Any]:
    """A reader's parameters after the first are the `data.args` that it takes."""
    first = next(iter(inspect.signature(reader).parameters))
    arguments = check_arguments(reader, args, "data.args", supplied=[first])
    return arguments | {"split": arguments.get("split") or ALL} if all_splits and reader is ImageFiles else arguments


def _bind(
    reader: Callable[..., Source], what: object, args: Mapping[str, Any], all_splits: bool = False
) -> Callable[[], Source]:
    return partial(reader, what, **_arguments(reader, args, all_splits))


def _locate_torchvision(source: str, args: Mapping[str, Any], cache: Path) -> Origin:
    reader = partial(TorchvisionImages, source.partition(":")[2], args, cache / "torchvision")
    if "root" in args and (root := expand_home(str(args["root"])).resolve()).is_dir():
        folder = Folder(root)
        return Origin(source, folder.state(folder.names), reader, root)
    return Origin(source, "published", reader)


def _locate_folder(path: Path, args: Mapping[str, Any], all_splits: bool) -> Origin:
    if (path / MANIFEST).is_file():
        return Origin(str(path), file_state(path / MANIFEST), _bind(PreparedSource, PreparedImages(path), args), path)
    bulk = Bulk(Folder(path))

    def open_bulk() -> Source:
        reader, files, notes = bulk.choose()
        source = _bind(reader, files, args, all_splits)()
        source.notes = [*source.notes, *notes]
        return source

    return Origin(str(path), bulk.state(), open_bulk, path)


def _locate_file(path: Path, args: Mapping[str, Any], all_splits: bool) -> Origin:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        reader = _bind(open_npy if suffix == ".npy" else open_npz, path, args)
    elif suffix == ".parquet":
        reader = _bind(ParquetImages, [path], args)
    elif is_image(path.name) or is_idx(path.name) or is_label_file(path.name) or path.name == MANIFEST:
        raise UserError(f"data.source is the single file '{path.name}'. Set it to the folder, '{path.parent}'.")
    elif suffix == ".zip" or is_tar(path) or zipfile.is_zipfile(path):
        arguments = _arguments(ImageFiles, args, all_splits)
        # Listing a compressed tar reads all of it, so that waits until the cache has missed.
        return Origin(str(path), file_state(path), lambda: ImageFiles(Archive(path), **arguments))
    else:
        raise UserError(
            f"data.source '{path}' is not a kind of file that holds images. "
            "Give a folder, or a .zip, .tar, .tar.gz, .parquet, .npy or .npz file."
        )
    return Origin(str(path), file_state(path), reader)


def _advice_for_missing(path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*")]
    if close := get_close_matches(path.name, beside, n=1, cutoff=0.75):
        return f"Did you mean '{path.parent / close[0]}'?"
    return f"Give a path (relative ones start at '{Path.cwd()}'), builtin:fashion, torchvision:NAME or module:factory."
