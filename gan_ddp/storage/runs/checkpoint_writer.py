"""Checkpoints go to disk in the background, one at a time, while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from gan_ddp.storage.runs.checkpoint_file import BEST, list_checkpoints, step_name, write_checkpoint
from gan_ddp.storage.runs.folder import UNSAVED, writing


class CheckpointWriter:
    def __init__(self, run_dir: Path, keep: int) -> None:
        self._run_dir, self._keep = run_dir, keep
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._latest: Future[None] | None = None
        self._failure: Exception | None = None  # The first. Later checkpoints are still tried.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def submit(self, state: dict[str, Any], step: int, numbered: bool, best: bool, prune: bool) -> None:
        """Write `state`, which nobody may change afterwards, as the step's checkpoint, the best one, or both."""
        self._finish()
        # The best goes first: a run that resumes from this step will not come by it again.
        names = [BEST] * best + [step_name(step, ".pt")] * numbered
        self._latest = self._thread.submit(self._write, state, names, prune)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def wait(self) -> None:
        """Return once all is on disk, or raise the reason why something is not."""
        self._finish()
        if self._failure:
            raise self._failure

    def _finish(self) -> None:
        if self._latest is not None:
            self._latest.result()

    def _write(self, state: dict[str, Any], names: list[str], prune: bool) -> None:
        folder = self._run_dir / "checkpoints"
        try:
            for name in names:
                with writing(folder / name):
                    folder.mkdir(parents=True, exist_ok=True)  # It may have been deleted, to free the disk.
                    write_checkpoint(folder / name, state)
            with writing(folder):
                (self._run_dir / UNSAVED).unlink(missing_ok=True)
                for old in list_checkpoints(self._run_dir)[: -self._keep] if prune else []:
                    old.unlink(missing_ok=True)
        except Exception as error:
            self._failure = self._failure or error
