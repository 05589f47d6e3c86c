"""The run folder, as its one owner sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gan_ddp import console
from gan_ddp.errors import TrainingError, UserError
from gan_ddp.runs.checkpoint_file import (
    PARTIAL_SUFFIX,
    DamagedCheckpoint,
    atomic_write,
    list_checkpoints,
    read_checkpoint,
)

_CONFIG_HEADER = "# The resolved configuration of this run. Pass this file to --config to repeat it.\n"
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FileLock | None = None

    def acquire(self) -> dict[str, Any] | None:
        """Lock the folder, and return its newest sound checkpoint if it has any."""
        try:
            self._refuse_foreign_files()
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock", thread_local=False)
            self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_LOCK)
            for leftover in (self.path / "checkpoints").glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            with atomic_write(self.path / "checkpoints" / ".writable"):
                pass
            (self.path / "checkpoints" / ".writable").unlink()
            return self._newest_sound_checkpoint()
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

    def _refuse_foreign_files(self) -> None:
        config = self.path / "config.yaml"
        is_ours = config.exists() and config.read_bytes().startswith(_CONFIG_HEADER.encode())
        for name in ("config.yaml", "metrics.jsonl"):
            if (self.path / name).exists() and not (is_ours or list_checkpoints(self.path)):
                raise UserError(f"{self.path} is not a run, and its {name} would be lost. Choose another run.dir.")

    def _newest_sound_checkpoint(self) -> dict[str, Any] | None:
        damaged: list[Path] = []
        for path in reversed(list_checkpoints(self.path)):
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint:
                damaged.append(path)
                continue
            for bad in damaged:
                aside = bad.replace(bad.with_name(f"{bad.name}.damaged"))
                console.warn(f"{bad} is damaged. It is kept as {aside.name}, and {path.name} is used instead.")
            return checkpoint
        if damaged:
            raise UserError(
                f"Every checkpoint in {damaged[0].parent} is damaged ({', '.join(path.name for path in damaged)}). "
                "Restore one, or move them away to start again from step 0."
            )
        return None
