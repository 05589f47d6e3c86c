"""Where decoded images are kept, and how an entry comes to be there whole or not at all."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from gan_ddp import console
from gan_ddp.config.schema import DataConfig, Resolution
from gan_ddp.data.cache import prepared
from gan_ddp.data.cache.prepared import PreparedImages
from gan_ddp.data.decoding import ImageFormat
from gan_ddp.data.formats.containers import expand_home
from gan_ddp.data.origins import Origin
from gan_ddp.errors import UserError

T = TypeVar("T")


def cache_root() -> Path:
    """`$GAN_DDP_CACHE`, or `gan_ddp` in the user's cache folder."""
    if chosen := os.environ.get("GAN_DDP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gan_ddp"


def cache_folder(config: DataConfig) -> Path:
    return expand_home(config.cache_dir) if config.cache_dir else cache_root()


def open_cached(origin: Origin, config: DataConfig, root: Path) -> PreparedImages:
    """The cache's entry for a source as it is now, built if need be. Without `config.cache` it holds no pixels."""
    slot = root / "data" / slot_name(origin, config.args, config.resolution, config.fit)
    images = find_or_build(origin, slot, lambda: _find(slot, origin, config), lambda: _build(slot, origin, config))
    if not images.has_pixels:
        images.source = origin.open().rescaled(images.value_ranges)
        images.source.require_random_access()
    return images


def find_or_build(origin: Origin, slot: Path, find: Callable[[], T | None], build: Callable[[], T]) -> T:
    """Of the processes that miss an entry at once, one builds it."""
    root = slot.parents[1]
    if origin.folder is not None and _would_be_listed(root.resolve(), origin.folder):
        raise UserError(f"The cache '{root}' lies inside the data folder. Set data.cache_dir to a folder outside it.")
    try:
        if (found := find()) is not None:
            return found
        slot.mkdir(parents=True, exist_ok=True)
        with _locked(slot):
            return find() or build()
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in '{root}': {error.strerror or error}. "
            "Set data.cache_dir or GAN_DDP_CACHE to a folder that you can write to."
        ) from error


def _would_be_listed(path: Path, folder: Path) -> bool:
    """Hidden folders do not count, or nobody could train on their home folder."""
    return path.is_relative_to(folder) and not any(part.startswith(".") for part in path.relative_to(folder).parts)


def slot_name(origin: Origin, args: Mapping[str, Any], size: Resolution | str, *settings: object) -> str:
    """A slot holds one source at one size. Its entries differ in channels, and in the state of the source's files."""
    key = repr(
        (prepared.VERSION, origin.name, sorted(args.items()), size, *settings, origin.value_range, origin.all_splits)
    )
    title = re.sub(r"[^A-Za-z0-9]+", "-", Path(origin.name).name)[:40].strip("-") or "images"
    pixels = "x".join(map(str, size)) if isinstance(size, tuple) else size
    return f"{title}-{pixels}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def _entry_name(origin: Origin, channels: int, with_pixels: bool) -> str:
    return f"{origin.state}-{channels}-{'pixels' if with_pixels else 'index'}"


def _find(slot: Path, origin: Origin, config: DataConfig) -> PreparedImages | None:
    for channels in [config.channels] if config.channels else [3, 1]:
        with suppress(UserError):  # Missing or damaged: either way it gets built.
            images = PreparedImages(slot / _entry_name(origin, channels, config.cache), is_cache=True)
            if config.channels or images.inventory.source_channels == channels:
                return images
    return None


def _build(slot: Path, origin: Origin, config: DataConfig) -> PreparedImages:
    source = origin.open()
    if not config.cache:
        source.require_random_access()
    target = ImageFormat(config.resolution, config.channels or source.channels, config.fit)
    entry = slot / _entry_name(origin, target.channels, config.cache)
    with new_entry(entry, origin) as draft:
        prepared.write(draft, source, target, with_pixels=config.cache)
    return PreparedImages(entry, is_cache=True)


def new_entry(entry: Path, origin: Origin) -> AbstractContextManager[Path]:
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
