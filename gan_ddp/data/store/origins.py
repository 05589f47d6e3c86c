"""Which kind of source a key such as `data.source` names, found out without reading its items."""

import hashlib
import inspect
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gan_ddp.config.registry import check_arguments
from gan_ddp.config.schema import DataConfig, ValueRange
from gan_ddp.data.images.decoding import IMAGE_SUFFIXES
from gan_ddp.data.images.scale import Scale
from gan_ddp.data.limits import memory_for
from gan_ddp.data.sources.arrays import open_npy, open_npz
from gan_ddp.data.sources.containers import Archive, Folder, expand_home, file_state, is_tar, tidy_name
from gan_ddp.data.sources.files import ANY_IMAGE, ArrayFiles, Files, Wanted, reader_for
from gan_ddp.data.sources.idx import is_idx
from gan_ddp.data.sources.labels.files import is_label_file
from gan_ddp.data.sources.mixed_folders import Bulk
from gan_ddp.data.sources.parquet import ParquetImages
from gan_ddp.data.sources.source import Source
from gan_ddp.data.sources.splits import ALL, TRAINABLE, usual_spelling
from gan_ddp.data.sources.torchvision_sets import TorchvisionImages
from gan_ddp.data.sources.user_data import is_user_data
from gan_ddp.data.store.store import MANIFEST, PreparedSource, Store
from gan_ddp.errors import UserError, suggest

_BUILTIN = {"builtin:fashion": Path(__file__).parents[1] / "assets" / "fashion.npz"}


@dataclass(frozen=True)
class Request:
    """One source, and what is wanted of it."""

    source: str
    args: Mapping[str, Any]
    value_range: ValueRange | None = None
    wanted: Wanted = ANY_IMAGE
    labelled: bool = True
    holds_out: bool = False  # The val and test splits will be opened on their own.
    condition: tuple[str, ...] = ()
    keys: tuple[str, str] = ("data.source", "data.value_range")  # For messages.

    @classmethod
    def of_targets(cls, config: DataConfig) -> "Request":
        return cls(config.source, config.args, config.value_range, condition=tuple(config.condition))

    @classmethod
    def of_inputs(cls, config: DataConfig) -> "Request":
        """Without `data.inputs`, they are a part of `data.source`. The halves of a file share its scale by default."""
        if config.inputs is None:
            value_range = config.input_value_range or (config.value_range if config.side_by_side else None)
            return cls(config.source, config.args, value_range, keys=("data.source", "data.input_value_range"))
        # The other arguments are those of the targets' reader.
        args = {key: each for key, each in config.args.items() if key == "labels" and not is_user_data(config.inputs)}
        return cls(config.inputs, args, config.input_value_range, keys=("data.inputs", "data.input_value_range"))

    def without(self, other: str | None) -> "Request":
        """Less the files of another source that lies inside this one."""
        folder, inner = (expand_home(each or self.source).resolve() for each in (self.source, other))
        if inner == folder or not inner.is_relative_to(folder):
            return self
        return replace(self, wanted=Wanted(pattern=f"^(?!{re.escape(tidy_name(str(inner.relative_to(folder))))}/)"))

    def of_split(self, split: str) -> "Request":
        return replace(self, args={**self.args, "split": split}, holds_out=False)


@dataclass(frozen=True)
class Origin:
    """Enough about a source to find it in the cache, and the way to open it if it is not there."""

    request: Request
    name: str
    state: str  # Changes whenever the source's files do.
    reader: Callable[[], Source]
    folder: Path | None = None  # The user's folder, which nothing may be written into.

    @cached_property
    def source(self) -> Source:
        with memory_for(self.name):
            source = self.reader()
        if self.request.wanted.suffixes == IMAGE_SUFFIXES and not isinstance(source, PreparedSource):
            source.scale = Scale(self.request.value_range, self.request.keys[1])
        if not self.request.labelled:
            return source.without_labels()
        return source.with_condition(self.request.condition) if self.request.condition else source


def locate(request: Request, cache: Path) -> Origin:
    source, key = request.source, request.keys[0]
    if source.startswith("builtin:"):
        if source not in _BUILTIN:
            raise UserError(f"Unknown {key} '{source}'. {suggest(source, _BUILTIN)}")
        state = hashlib.sha256(_BUILTIN[source].read_bytes()).hexdigest()[:16]  # The same in every installation.
        return Origin(request, source, state, _bind(open_npz, _BUILTIN[source], request))
    if source.startswith("torchvision:"):
        return _locate_torchvision(request, cache)
    path = expand_home(source)
    try:
        if path.is_dir():
            return _locate_folder(path.resolve(), request)
        if path.is_file():
            return _locate_file(path.parent.resolve() / path.name, request)  # A link's target may have no suffix.
    except OSError as error:
        raise UserError(f"Cannot read {key} '{source}': {error.strerror}. Make it readable.") from error
    raise UserError(f"{key} '{source}' does not exist. {_advice_for_missing(path)}")


def _arguments(reader: Callable[..., Source], request: Request) -> dict[str, Any]:
    """A reader's parameters after the first are the `data.args` that it takes."""
    first = next(iter(inspect.signature(reader).parameters))
    arguments = check_arguments(reader, request.args, "data.args", supplied=[first, "wanted"])
    if reader not in (Files, ArrayFiles):
        return arguments
    if request.holds_out and usual_spelling(arguments.get("split") or ALL) == ALL:
        arguments["split"] = TRAINABLE
    return arguments | {"wanted": request.wanted}


def _bind(reader: Callable[..., Source], what: object, request: Request) -> Callable[[], Source]:
    return partial(reader, what, **_arguments(reader, request))


def _locate_torchvision(request: Request, cache: Path) -> Origin:
    source, args = request.source, request.args
    reader = partial(TorchvisionImages, source.partition(":")[2], args, cache / "torchvision")
    if "root" in args and (root := expand_home(str(args["root"])).resolve()).is_dir():
        folder = Folder(root)
        return Origin(request, source, folder.state(folder.names), reader, root)
    return Origin(request, source, "published", reader)


def _locate_folder(path: Path, request: Request) -> Origin:
    if (path / MANIFEST).is_file() and request.wanted.suffixes == IMAGE_SUFFIXES:
        return Origin(
            request, str(path), file_state(path / MANIFEST), _bind(PreparedSource, Store(path), request), path
        )
    bulk = Bulk(Folder(path), request.wanted)

    def open_bulk() -> Source:
        reader, files, notes = bulk.choose()
        source = _bind(reader, files, request)()
        source.notes = [*source.notes, *notes]
        return source

    return Origin(request, str(path), bulk.state(), open_bulk, path)


def _locate_file(path: Path, request: Request) -> Origin:
    suffix, key = path.suffix.lower(), request.keys[0]
    if suffix in (".npy", ".npz"):
        reader = _bind(open_npy if suffix == ".npy" else open_npz, path, request)
    elif suffix == ".parquet":
        reader = _bind(ParquetImages, [path], request)
    elif request.wanted(path.name) or is_idx(path.name) or is_label_file(path.name) or path.name == MANIFEST:
        raise UserError(f"{key} is the single file '{path.name}'. Set it to the folder, '{path.parent}'.")
    elif suffix == ".zip" or is_tar(path) or zipfile.is_zipfile(path):
        _arguments(ArrayFiles, request)
        # Listing a compressed tar reads all of it, so that waits until the cache has missed.
        return Origin(request, str(path), file_state(path), lambda: _open_archive(Archive(path), request))
    else:
        raise UserError(
            f"{key} '{path}' is not a kind of file that holds images. "
            "Give a folder, or a .zip, .tar, .tar.gz, .parquet, .npy or .npz file."
        )
    return Origin(request, str(path), file_state(path), reader)


def _open_archive(archive: Archive, request: Request) -> Source:
    return _bind(reader_for(archive.names, request.wanted), archive, request)()


def _advice_for_missing(path: Path) -> str:
    beside = [entry.name for entry in path.parent.glob("*")]
    if close := get_close_matches(path.name, beside, n=1, cutoff=0.75):
        return f"Did you mean '{path.parent / close[0]}'?"
    return f"Give a path (relative ones start at '{Path.cwd()}'), builtin:fashion, torchvision:NAME or module:factory."
