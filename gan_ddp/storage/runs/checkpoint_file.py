"""One checkpoint file: written atomically, read without running its code."""

import pickle
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch

from gan_ddp.config.migrations import migrate_checkpoint
from gan_ddp.config.schema import ROLES
from gan_ddp.errors import UserError
from gan_ddp.files.atomic import atomic_write
from gan_ddp.files.pickles import load_torch
from gan_ddp.storage.runs.disk_buffer import DiskBuffer, release_pages

FORMAT_VERSION = 3
BEST = "best.pt"
FURTHER_NET = "net/"


class DamagedCheckpoint(UserError):
    """The file is cut short or its bytes have changed."""


class _Releasing:
    """A file for `torch.save`, after which a on_disk tensor leaves memory again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        release_pages()
        return written


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, cast(BinaryIO, _Releasing(file)))
        except RuntimeError as error:
            # torch.save hides a full disk behind a message about stream positions.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path, on_disk: bool = False, device: str = "cpu") -> dict[str, Any]:
    """`on_disk` leaves its tensors on disk until they are read. On the `meta` device they take no memory either."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    buffer = DiskBuffer(path.parent, path.stat().st_size) if on_disk else None
    try:
        if not zipfile.is_zipfile(path):
            raise zipfile.BadZipFile("File is not a zip file")
        state = load_torch(path, buffer.keep_storage if buffer else device)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain values, so it was not loaded.") from error
    except MemoryError:
        raise
    except Exception as error:  # Damaged bytes surface as almost any exception.
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({error}).") from error
    if buffer:
        buffer.seal()
    return as_checkpoint(state, path)


def is_checkpoint(state: Any) -> bool:
    return isinstance(state, dict) and isinstance(state.get("format_version"), int)


def as_checkpoint(state: Any, path: Path) -> dict[str, Any]:
    """In today's format."""
    if not is_checkpoint(state):
        raise UserError(f"{path} is not a gan_ddp checkpoint: it has no format_version.")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {state['format_version']}, and this gan_ddp reads up to {FORMAT_VERSION}. "
            "Upgrade gan_ddp."
        )
    try:
        return migrate_checkpoint(state, path)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not describe a model. Give a checkpoint that gan_ddp wrote.") from error


class Newest(NamedTuple):
    path: Path | None
    state: dict[str, Any] | None
    best: dict[str, Any] | None  # What a sound best.pt holds.
    damaged: dict[Path, DamagedCheckpoint]  # Those that were passed over.


def read_newest(run_dir: Path, read: Callable[[Path], dict[str, Any]] = read_checkpoint) -> Newest:
    """A run's newest sound checkpoint. That may be best.pt, which is a whole one too."""
    damaged = {}

    def sound(paths: Iterable[Path]) -> tuple[Path | None, dict[str, Any] | None]:
        for path in paths:
            try:
                return path, read(path)
            except DamagedCheckpoint as error:
                damaged[path] = error
        return None, None

    path, state = sound(reversed(list_checkpoints(run_dir)))
    best_path, best = sound((run_dir / "checkpoints").glob(BEST))
    if best is not None and (state is None or best.get("step", 0) > state.get("step", 0)):
        path, state = best_path, best
    return Newest(path, state, best, damaged)


def read_header(run_dir: Path) -> dict[str, Any] | None:
    """The newest checkpoint without its tensors' values, which takes no time."""
    with suppress(OSError, UserError):  # Opening the folder reports all that is wrong with it.
        return read_newest(run_dir, partial(read_checkpoint, device="meta")).state
    return None


def net_key(name: str) -> str:
    """Where a checkpoint holds that net."""
    return name if name in ROLES else FURTHER_NET + name


def step_name(step: int, suffix: str) -> str:
    return f"step-{step:08d}{suffix}"


def files_by_step(folder: Path, suffix: str) -> list[tuple[int, Path]]:
    """The files that `step_name` named, oldest first."""
    return sorted((int(path.stem[5:]), path) for path in folder.glob(f"step-*{suffix}") if path.stem[5:].isdigit())


def list_checkpoints(run_dir: Path) -> list[Path]:
    """A run's numbered checkpoints, oldest first."""
    return [path for _, path in files_by_step(run_dir / "checkpoints", ".pt")]
