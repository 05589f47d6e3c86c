"""Where decoded images are kept, and how an entry comes to be there whole or not at all."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gan_ddp import console
from gan_ddp.config.schema import DataConfig
from gan_ddp.data.cache import prepared
from gan_ddp.data.cache.prepared import PreparedImages
from gan_ddp.data.decoding import ImageFormat
from gan_ddp.data.origins import Origin
from gan_ddp.errors import UserError


def cache_root() -> Path:
    """`$GAN_DDP_CACHE`, or `gan_ddp` in the user's cache folder."""
    if chosen := os.environ.get("GAN_DDP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gan_ddp"


def open_cached(origin: Origin, config: DataConfig, root: Path) -> PreparedImages:
    """The cache's entry for a source as it is now, built if need be. Without `config.cache` it holds no pixels."""
    if origin.folder is not None and _would_be_listed(root.resolve(), origin.folder):
        raise UserError(f"The cache '{root}' lies inside the data folder. Set data.cache_dir to a folder outside it.")
    slot = root / "data" / _slot_name(origin, config)
    try:
        images = _find(slot, origin, config)
        if images is None:
            slot.mkdir(parents=True, exist_ok=True)
            with _locked(slot):
                images = _find(slot, origin, config) or _build(slot, origin, config)
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in '{root}': {error.strerror or error}. "
            "Set data.cache_dir or GAN_DDP_CACHE to a folder that you can write to."
        ) from error
    if not images.has_pixels:
        images.source = origin.open()
        images.source.require_random_access()
    return images


def _would_be_listed(path: Path, folder: Path) -> bool:
    """Hidden folders do not count, or nobody could train on their home folder."""
    return path.is_relative_to(folder) and not any(part.startswith(".") for part in path.relative_to(folder).parts)


def _slot_name(origin: Origin, config: DataConfig) -> str:
    """A slot holds one source at one size. Its entries differ in channels, and in the state of the source's files."""
    key = repr((prepared.VERSION, origin.name, sorted(config.args.items()), config.resolution, config.fit))
    title = re.sub(r"[^A-Za-z0-9]+", "-", Path(origin.name).name)[:40].strip("-") or "images"
    return f"{title}-{config.resolution}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def _entry_name(origin: Origin, channels: int, with_pixels: bool) -> str:
    return f"{origin.state}-{channels}-{'pixels' if with_pixels else 'index'}"


def _find(slot: Path, origin: Origin, config: DataConfig) -> PreparedImages | None:
    for channels in [config.channels] if config.channels else [3, 1]:
        with suppress(UserError):  # Missing or damaged: either way it gets built.
            images = PreparedImages(slot / _entry_name(origin, channels, config.cache))
            if config.channels or images.inventory.source_channels == channels:
                return images
    return None


def _build(slot: Path, origin: Origin, config: DataConfig) -> PreparedImages:
    source = origin.open()
    if not config.cache:
        source.require_random_access()
    target = ImageFormat(config.resolution, config.channels or source.channels, config.fit)
    entry = slot / _entry_name(origin, target.channels, config.cache)
    # Runs that still map an outdated entry keep their pixels until they end.
    for other in slot.iterdir():
        if other.is_dir() and (other == entry or not other.name.startswith(origin.state)):
            shutil.rmtree(other, ignore_errors=True)
    with whole_or_absent(entry) as draft:
        prepared.write(draft, source, target, with_pixels=config.cache)
    return PreparedImages(entry)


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
