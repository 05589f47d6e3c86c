"""Where decoded images are kept, and how an entry comes to be there whole or not at all."""

import hashlib
import inspect
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from pathlib import Path

from filelock import FileLock, Timeout

from gan_ddp import console
from gan_ddp.config.schema import DataConfig
from gan_ddp.data.sources.containers import expand_home
from gan_ddp.data.store import store
from gan_ddp.data.store.origins import Origin
from gan_ddp.data.store.scanning import Preparation
from gan_ddp.data.store.store import Store
from gan_ddp.errors import UserError


def cache_root() -> Path:
    """`$GAN_DDP_CACHE`, or `gan_ddp` in the user's cache folder."""
    if chosen := os.environ.get("GAN_DDP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gan_ddp"


def cache_folder(config: DataConfig) -> Path:
    return expand_home(config.cache_dir) if config.cache_dir else cache_root()


def open_store(origin: Origin, config: DataConfig, preparation: Preparation) -> Store:
    """The cache's entry for a source as it is now. Of the processes that miss it at once, one builds it."""
    entry, root = _entry(origin, config, preparation), cache_folder(config)
    if origin.folder is not None and _would_be_listed(root.resolve(), origin.folder):
        raise UserError(f"The cache '{root}' lies inside the data folder. Set data.cache_dir to a folder outside it.")
    try:
        if (found := find_store(origin, config, preparation)) is not None:
            return found
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _locked(entry.parent):
            if (found := find_store(origin, config, preparation)) is not None:
                return found
            if not config.cache:
                origin.source.require_random_access()
            with _new_entry(entry, origin) as draft:
                store.write(draft, origin.source, preparation, with_values=config.cache)
            return _reading(Store(entry, type(preparation), is_cache=True), origin, config)
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in '{root}': {error.strerror or error}. "
            "Set data.cache_dir or GAN_DDP_CACHE to a folder that you can write to."
        ) from error


def find_store(origin: Origin, config: DataConfig, preparation: Preparation) -> Store | None:
    """None if the entry is missing or damaged: either way it gets built."""
    try:
        found = Store(_entry(origin, config, preparation), type(preparation), is_cache=True)
    except UserError:
        return None
    return _reading(found, origin, config)


def _reading(found: Store, origin: Origin, config: DataConfig) -> Store:
    if not config.cache:  # The entry is only an index.
        found.source = origin.source.rescaled(found.value_ranges, found.bands)
        found.source.require_random_access()
    return found


def _would_be_listed(path: Path, folder: Path) -> bool:
    """Hidden folders do not count, or nobody could train on their home folder."""
    return path.is_relative_to(folder) and not any(part.startswith(".") for part in path.relative_to(folder).parts)


def _entry(origin: Origin, config: DataConfig, preparation: Preparation) -> Path:
    """A slot holds one part of one source. Its entries differ in their preparation, and in the state of its files."""
    request = origin.request
    part: tuple[object, ...] = (
        sorted(request.args.items()),
        request.value_range,
        request.wanted,
        request.labelled,
        request.holds_out,
    )
    part += (request.condition,)
    title = re.sub(r"[^A-Za-z0-9]+", "-", Path(origin.name).name)[:40].strip("-") or "images"
    slot = f"{title}-{_short_hash(store.VERSION, origin.name, part)}"
    form = _short_hash(type(preparation).__name__, astuple(preparation), _own_code(type(preparation)))
    return cache_folder(config) / "data" / slot / f"{origin.state}-{form}-{'values' if config.cache else 'index'}"


def _own_code(kind: type) -> object:
    """Ours goes by `store.VERSION`. A user's `decode` may be edited from one launch to the next."""
    if kind.__module__.startswith("gan_ddp."):
        return None
    try:
        return inspect.getsource(sys.modules[kind.__module__])
    except (OSError, TypeError):  # In a notebook, each run of its cell makes another class.
        return os.getpid(), id(kind)


def _short_hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def _new_entry(entry: Path, origin: Origin) -> AbstractContextManager[Path]:
    """A draft of an entry, in place of those that the source has outdated. Runs that read one keep their pixels."""
    if entry.exists():
        console.say(f"The cache '{entry}' is damaged or outdated, so it is built again.")
    for other in entry.parent.iterdir():
        if other.is_dir() and (other == entry or not other.name.startswith(origin.state)):
            shutil.rmtree(other, ignore_errors=True)
    return whole_or_absent(entry)


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """An empty draft that becomes `folder` in one step if the block succeeds."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # Left by a killed process.
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(slot: Path) -> Iterator[None]:
    lock = FileLock(slot / "lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        console.say(f"Waiting for another process that is preparing the same images in '{slot}'.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
