"""`metrics.jsonl`, TensorBoard and the sample grids. Whatever a lost launch wrote past its checkpoint is taken back."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any, Self

from torch import Tensor

from gan_ddp.runs.checkpoint_file import files_by_step, step_name
from gan_ddp.runs.folder import writing
from gan_ddp.runs.pictures import save_png


class Journal:
    def __init__(self, run_dir: Path, done: int, config_text: str) -> None:
        # Only the leader pays for this import.
        from gan_ddp.runs.dashboard import Dashboard

        self._run_dir, self._metrics = run_dir, run_dir / "metrics.jsonl"
        with writing(run_dir):
            (run_dir / "samples").mkdir(exist_ok=True)
            self._forget_after(done)
            self._board = Dashboard(run_dir / "tensorboard", done, config_text)
        self._first_launch = done == 0
        self.add_text("config", indent(config_text, "    "), done + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self._board.close()
        except OSError:
            if failure is None:
                raise

    def add_metrics(self, metrics: dict[str, float], step: int, protocol: dict[str, Any] | None = None) -> None:
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(line | ({"eval/protocol": protocol} if protocol else {})) + "\n")
        with writing(self._run_dir / "tensorboard"):
            self._board.add_scalars(metrics, step)

    def add_samples(self, grid: Tensor, step: int) -> None:
        path = self._run_dir / "samples" / step_name(step, ".png")
        with writing(path):
            save_png(grid, path)
        self._add_picture("samples", grid, step)

    def add_reals(self, grid: Tensor) -> None:
        if self._first_launch:
            self._add_picture("reals", grid, step=1)

    def add_text(self, name: str, text: str, step: int) -> None:
        with writing(self._run_dir / "tensorboard"):
            self._board.add_text(name, text, step)

    def _add_picture(self, name: str, picture: Tensor, step: int) -> None:
        with writing(self._run_dir / "tensorboard"):
            self._board.add_picture(name, picture, step)

    def _forget_after(self, done: int) -> None:
        for step, grid in files_by_step(self._run_dir / "samples", ".png"):
            if step > done:
                grid.unlink()
        if not self._metrics.exists():
            return
        kept = 0
        with self._metrics.open("rb") as lines:
            for line in lines:
                if _step_of(line) > done:
                    break
                kept += len(line)
        os.truncate(self._metrics, kept)


def read_evaluation(run_dir: Path, step: int) -> tuple[dict[str, float], dict[str, Any]] | None:
    """The scores that a run recorded at a step, and their protocol."""
    with suppress(OSError), (run_dir / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            if b'"eval/protocol"' in line and _step_of(line) == step:
                found = {name[5:]: value for name, value in json.loads(line).items() if name.startswith("eval/")}
                protocol = found.pop("protocol")
                return {name: math.nan if value is None else value for name, value in found.items()}, protocol
    return None


def _step_of(line: bytes) -> float:
    """A line that was cut short belongs to no step that was kept."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
