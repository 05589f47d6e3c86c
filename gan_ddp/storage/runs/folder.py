"""The run folder, as its one owner sees it."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gan_ddp import console
from gan_ddp.config.schema import Config
from gan_ddp.errors import TrainingError, UserError, listing
from gan_ddp.files.atomic import PARTIAL_SUFFIX, atomic_write
from gan_ddp.storage.runs.checkpoint_file import BEST, list_checkpoints, read_checkpoint, read_newest, step_name

_CONFIG_HEADER = "# The resolved configuration of this run. Pass this file to --config to repeat it.\n"
_RECORDS = ("metrics.jsonl", "samples/step-*.png", "tensorboard/events.out.tfevents.*")
# There until the first checkpoint is. It tells a run that was killed early from one whose checkpoints were deleted.
UNSAVED = ".unsaved"
_SECONDS_TO_WAIT_FOR_LOCK = 4  # The ranks of a killed launcher need a moment to save.


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a lost folder into a message."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {error.strerror or error}. Earlier checkpoints are unharmed: "
            "mend that, and launch the same command again to resume."
        ) from error


def folder_of(config: Config) -> Path:
    return Path(config.run.dir).expanduser()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FileLock | None = None
        self._best_step: int | None = None  # Of the best.pt that an earlier launch left.

    @property
    def has_saved(self) -> bool:
        return any(
            os.access(path, os.F_OK) for path in [*list_checkpoints(self.path), self.path / "checkpoints" / BEST]
        )

    @property
    def newest_grid(self) -> Path | None:
        return max(self.path.glob("samples/step-*.png"), default=None)

    def refuse_inside(self, sources: Iterable[str | None]) -> None:
        """Reading data passes over run folders, so one must be neither a data folder nor a part of one with files."""
        here = Path(os.path.realpath(self.path))
        for source in filter(None, sources):
            data = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111 (Path's raises for ~draft)
            is_part = here.is_relative_to(data) and not (here / "checkpoints").is_dir() and any(here.glob("[!.]*"))
            if here == data or is_part:
                raise UserError(
                    f"run.dir {self.path} holds data of '{source}', and the run's own files would change that. "
                    "Choose a new folder for the run."
                )

    def acquire(self, on_disk: bool = False) -> dict[str, Any] | None:
        """Lock the folder, and return its newest sound checkpoint if it has any."""
        try:
            self._refuse_foreign_files()
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock", thread_local=False)
            self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_LOCK)
            for name in ("checkpoints", "samples"):
                for leftover in self.path.glob(f"{name}/.*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            with atomic_write(self.path / "checkpoints" / ".writable"):
                pass
            (self.path / "checkpoints" / ".writable").unlink()
            if (checkpoint := self._newest_sound_checkpoint(on_disk)) is None:
                self._begin()
            else:
                (self.path / UNSAVED).unlink(missing_ok=True)
            return checkpoint
        except Timeout:
            raise UserError(f"Another launch is training in {self.path}. Stop it, or choose another run.dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to run.dir {self.path}: {error.strerror}. Choose another.") from error

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def write_config(self, text: str) -> None:
        with writing(self.path / "config.yaml"), atomic_write(self.path / "config.yaml") as file:
            file.write((_CONFIG_HEADER + text).encode())

    def keep_best(self) -> None:
        """Copy best.pt, for a launch whose scores cannot be compared with it."""
        if self._best_step is not None:
            best = self.path / "checkpoints" / BEST
            kept = best.with_name(f"best-{step_name(self._best_step, '.pt')}")
            with writing(kept), best.open("rb") as original, atomic_write(kept) as file:
                shutil.copyfileobj(original, file)
            console.say(f"Scores are now measured in another way, so the best so far is kept as {kept}.")

    def _refuse_foreign_files(self) -> None:
        config = self.path / "config.yaml"
        is_ours = config.exists() and config.read_bytes().startswith(_CONFIG_HEADER.encode())
        if config.exists() and not (is_ours or self.has_saved):
            raise UserError(f"{self.path} is not a run, and its config.yaml would be lost. Choose another run.dir.")

    def _begin(self) -> None:
        records = [pattern.partition("/")[0] for pattern in _RECORDS if any(self.path.glob(pattern))]
        if records and not (self.path / UNSAVED).exists():
            raise UserError(
                f"{self.path} has no checkpoint to resume from, and its {', '.join(records)} would be lost by starting "
                f"again. Put a checkpoint back in {self.path / 'checkpoints'}, choose another run.dir, or delete it."
            )
        (self.path / UNSAVED).touch()

    def _newest_sound_checkpoint(self, on_disk: bool) -> dict[str, Any] | None:
        """Going on from one that is older than best.pt could replace that with a worse."""
        folder = self.path / "checkpoints"
        path, newest, best, damaged = read_newest(self.path, partial(read_checkpoint, on_disk=on_disk))
        if best and newest:
            if newest is best:
                console.say(f"The newest sound checkpoint is {path}.")
            if "best" in best:
                newest.setdefault("best", best["best"])  # Evaluation has been off since.
            if (best["step"], True) != (newest["step"], "unscored" in newest):  # Or it is about to be made again.
                self._best_step = best["step"]
        if damaged and newest is None:
            raise UserError(
                f"Every checkpoint in {folder} is damaged ({listing([path.name for path in damaged])}). "
                "Restore one, or choose another run.dir."
            )
        for bad in damaged:
            aside = bad.replace(unused(bad.with_name(f"{bad.name}.damaged")))
            console.warn(f"{bad} is damaged. It is kept as {aside.name}, and the run goes on without it.")
        return newest


def unused(path: Path) -> Path:
    """`path`, with a number after it if it is taken."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in itertools.count(1))
    return next(each for each in names if not each.exists())


def append(path: Path, content: bytes) -> None:
    """Add all of it to a file, or nothing: a torn record would hide those after it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
