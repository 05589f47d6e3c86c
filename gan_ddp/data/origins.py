"""Which kind of source `data.source` names, found out without reading its images."""

import hashlib
import inspect
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from gan_ddp.config.registry import check_arguments
from gan_ddp.data.cache.prepared import MANIFEST, PreparedImages, PreparedSource
from gan_ddp.data.formats.arrays import open_npy, open_npz
from gan_ddp.data.formats.containers import Archive, Folder, expand_home, file_state, is_tar
from gan_ddp.data.formats.idx import is_idx, open_idx
from gan_ddp.data.formats.image_files import ImageFiles, is_image
from gan_ddp.data.formats.parquet import ParquetImages
from gan_ddp.data.formats.torchvision_sets import TorchvisionImages
from gan_ddp.data.labels.files import is_label_file
from gan_ddp.data.source import Source
from gan_ddp.errors import UserError, suggest

_BUILTIN = {"builtin:fashion": Path(__file__).parent / "assets" / "fashion.npz"}


@dataclass(frozen=True)
class Origin:
    """Enough about a source to find it in the cache, and the way to open it if it is not there."""

    name: str
    state: str  # Changes whenever the source's files do.
    open: Callable[[], Source]
    folder: Path | None = None  # The user's folder, which nothing may be written into.


def locate(source: str, args: Mapping[str, Any], cache: Path) -> Origin:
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
            return _locate_folder(path.resolve(), args)
        if path.is_file():
            return _locate_file(path.parent.resolve() / path.name, args)  # A link's target may have no suffix.
    except OSError as error:
        raise UserError(f"Cannot read data.source '{source}': {error.strerror}. Make it readable.") from error
    raise UserError(f"data.source '{source}' does not exist. {_advice_for_missing(path)}")


def _bind(reader: Callable[..., Source], what: object, args: Mapping[str, Any]) -> Callable[[], Source]:
    """A reader's parameters after the first are the `data.args` that it takes."""
    first = next(iter(inspect.signature(reader).parameters))
    return partial(reader, what, **check_arguments(reader, args, "data.args", supplied=[first]))


def _locate_torchvision(source: str, args: Mapping[str, Any], cache: Path) -> Origin:
    opener = partial(TorchvisionImages, source.partition(":")[2], args, cache / "torchvision")
    if "root" in args and (root := expand_home(str(args["root"])).resolve()).is_dir():
        folder = Folder(root)
        return Origin(source, folder.state(folder.names), opener, root)
    return Origin(source, "published", opener)


def _locate_folder(path: Path, args: Mapping[str, Any]) -> Origin:
    if (path / MANIFEST).is_file():
        return Origin(str(path), file_state(path / MANIFEST), _bind(PreparedSource, PreparedImages(path), args), path)
    folder = Folder(path)
    images = [name for name in folder.names if is_image(name) or is_label_file(name)]
    parquet = [name for name in folder.names if name.lower().endswith(".parquet")]
    idx = [name for name in folder.names if is_idx(name)]
    # A data set's repository holds a preview picture too, and a photo folder may hold a table: the bulk decides.
    names = max(images, parquet, idx, key=lambda kind: sum(map(folder.size, kind)))
    if names is images:
        opener = _bind(ImageFiles, folder, args)
    else:
        opener = _bind(open_idx if names is idx else ParquetImages, [folder.locate(name) for name in names], args)
    return Origin(str(path), folder.state(names), opener, path)


def _locate_file(path: Path, args: Mapping[str, Any]) -> Origin:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        opener = _bind(open_npy if suffix == ".npy" else open_npz, path, args)
    elif suffix == ".parquet":
        opener = _bind(ParquetImages, [path], args)
    elif is_image(path.name) or is_idx(path.name) or is_label_file(path.name) or path.name == MANIFEST:
        raise UserError(f"data.source is the single file '{path.name}'. Set it to the folder, '{path.parent}'.")
    elif suffix == ".zip" or is_tar(path) or zipfile.is_zipfile(path):
        arguments = check_arguments(ImageFiles, args, "data.args", supplied=["container"])
        # Listing a compressed tar reads all of it, so that waits until the cache has missed.
        return Origin(str(path), file_state(path), lambda: ImageFiles(Archive(path), **arguments))
    else:
        raise UserError(
            f"data.source '{path}' is not a kind of file that holds images. "
            "Give a folder, or a .zip, .tar, .tar.gz, .parquet, .npy or .npz file."
        )
    return Origin(str(path), file_state(path), opener)


def _advice_for_missing(path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*")]
    if close := get_close_matches(path.name, beside, n=1, cutoff=0.75):
        return f"Did you mean '{path.parent / close[0]}'?"
    return f"Give a path (relative ones start at '{Path.cwd()}'), builtin:fashion, torchvision:NAME or module:factory."
