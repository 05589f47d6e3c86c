"""One checkpoint file: written atomically, read without running its code."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from gan_ddp.errors import UserError
from gan_ddp.runs.spool import Spool, release_spooled

FORMAT_VERSION = 2
PARTIAL_SUFFIX = ".partial"
BEST = "best.pt"
_MOST_PACKING = 20  # torch.save does not compress, and weights hardly could be.


class DamagedCheckpoint(UserError):
    """The file is cut short or its bytes have changed."""


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file that is seen whole or not at all, even after a power cut."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class _Releasing:
    """A file for `torch.save`, after which a spooled tensor leaves memory again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        release_spooled()
        return written


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, cast(BinaryIO, _Releasing(file)))
        except RuntimeError as error:
            # torch.save hides a full disk behind a message about stream positions.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path, spooled: bool = False, device: str = "cpu") -> dict[str, Any]:
    """`spooled` leaves its tensors on disk until they are read. On the `meta` device they take no memory either."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        spool = Spool(path.parent, path.stat().st_size) if spooled else None
        try:
            archive = zipfile.ZipFile(file)
            if (unpacked := sum(each.file_size for each in archive.infolist())) > _MOST_PACKING * path.stat().st_size:
                raise zipfile.BadZipFile(f"it unpacks to {unpacked:,} bytes")
            # torch.load does not look at the archive's checksums.
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
            file.seek(0)
            state = torch.load(file, map_location=spool.keep_storage if spool else device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(f"{path} holds more than tensors and plain values, so it was not loaded.") from error
        except MemoryError:
            raise
        except Exception as error:  # Damaged bytes surface as almost any exception.
            raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({error}).") from error
    if spool:
        spool.seal()
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise UserError(f"{path} is not a gan_ddp checkpoint: it has no format_version.")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {state['format_version']}, and this gan_ddp reads up to {FORMAT_VERSION}. "
            "Upgrade gan_ddp."
        )
    return state


def step_name(step: int, suffix: str) -> str:
    return f"step-{step:08d}{suffix}"


def files_by_step(folder: Path, suffix: str) -> list[tuple[int, Path]]:
    """The files that `step_name` named, oldest first."""
    return sorted((int(path.stem[5:]), path) for path in folder.glob(f"step-*{suffix}") if path.stem[5:].isdigit())


def list_checkpoints(run_dir: Path) -> list[Path]:
    """A run's numbered checkpoints, oldest first."""
    return [path for _, path in files_by_step(run_dir / "checkpoints", ".pt")]
