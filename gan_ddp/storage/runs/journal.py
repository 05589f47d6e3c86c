"""`metrics.jsonl`, TensorBoard and the samples. What earlier launches wrote past the checkpoint is set aside."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import indent
from typing import Any

from torch import Tensor

from gan_ddp import console
from gan_ddp.data.fields.field import Sound
from gan_ddp.data.sound.files import write_wav
from gan_ddp.files.atomic import atomic_write
from gan_ddp.storage.runs.checkpoint_file import step_name
from gan_ddp.storage.runs.folder import append, unused, writing
from gan_ddp.storage.runs.pictures import save_png

_SAMPLE = re.compile(r"step-(\d+)(\.png|-.*\.wav)")
_OWN_PICTURES = ("samples", "reals", "nearest")


class Journal:
    def __init__(self, run_dir: Path, done: int, config_text: str) -> None:
        # Only the leader pays for this import.
        from gan_ddp.storage.runs.dashboard import Dashboard

        self._run_dir, self._metrics = run_dir, run_dir / "metrics.jsonl"
        self._failing: set[str] = set()
        with writing(run_dir):
            (run_dir / "samples").mkdir(exist_ok=True)
            self._set_aside_after(done)
            self._board = Dashboard(run_dir / "tensorboard", done, config_text)
        self._first_launch = done == 0
        self.add_text("config", indent(config_text, "    "), done + 1)

    def add_metrics(self, metrics: dict[str, float], step: int, protocol: dict[str, Any] | None = None) -> None:
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._trying(self._metrics.name):
            append(self._metrics, f"{json.dumps(line | ({'eval/protocol': protocol} if protocol else {}))}\n".encode())
        with self._trying("tensorboard"):
            self._board.add_scalars(metrics, step)

    def add_samples(self, grid: Tensor, step: int) -> None:
        with self._trying("samples") as folder:
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / step_name(step, ".png")) as file:
                save_png(grid, file)
            console.illustrate(folder / step_name(step, ".png"))
        self._add_picture("samples", grid, step)

    def add_sound(self, name: str, samples: Tensor, rate: int, step: int | None) -> None:
        """One channel with full scale at 1, in TensorBoard and in `samples/`. Without a step, it never changes."""
        samples, stem = samples.detach().float().flatten().cpu(), re.sub(r"[^\w.]+", "-", name)
        with self._trying("samples") as folder:
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / (f"{stem}.wav" if step is None else step_name(step, f"-{stem}.wav"))) as file:
                write_wav([samples.numpy()], rate, file)
        if step is not None or self._first_launch:
            with self._trying("tensorboard"):
                self._board.add_sound(name, samples, rate, 1 if step is None else step)

    def add_logged(self, name: str, logged: Tensor | Sound, step: int) -> None:
        """A callback's picture or sound. A launch begins at the step where the last ended, so the first counts."""
        tag = f"logged/{name}" if name in _OWN_PICTURES else name
        if self._board.last_steps.get(tag, -1) >= step:
            return
        self._board.last_steps[tag] = step
        if isinstance(logged, Sound):
            self.add_sound(tag, *logged, step)
        else:
            self._add_picture(tag, logged, step)

    def has_samples(self, step: int) -> bool:
        return os.access(self._run_dir / "samples" / step_name(step, ".png"), os.F_OK)

    def add_nearest(self, pairs: Tensor, step: int) -> None:
        with self._trying("nearest.png") as path, atomic_write(path) as file:
            save_png(pairs, file)
        self._add_picture("nearest", pairs, step)

    def add_reals(self, grid: Tensor) -> None:
        if self._first_launch:
            self._add_picture("reals", grid, step=1)

    def add_text(self, name: str, text: str, step: int) -> None:
        with self._trying("tensorboard"):
            self._board.add_text(name, text, step)

    def _add_picture(self, name: str, picture: Tensor, step: int) -> None:
        with self._trying("tensorboard"):
            self._board.add_picture(name, picture, step)

    @contextmanager
    def _trying(self, name: str) -> Iterator[Path]:
        """A log is not worth a run, so what cannot be written is left out."""
        try:
            yield self._run_dir / name
        except OSError as error:
            if name not in self._failing:
                self._failing.add(name)
                cause = error.strerror or error
                console.warn(f"Cannot write {self._run_dir / name}: {cause}. Training goes on, and it will have gaps.")

    def _set_aside_after(self, done: int) -> None:
        """TensorBoard shows only what these files hold, so its events need no copy."""
        named = ((path, _SAMPLE.fullmatch(path.name)) for path in self._run_dir.glob("samples/step-*"))
        samples = [path for path, found in named if found and int(found[1]) > done]
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.is_file() else []
        later = [line for line in lines if _step_of(line) > done]
        if not (samples or later):
            return
        aside = unused(self._run_dir / "superseded" / f"after-{step_name(done, '')}")
        aside.mkdir(parents=True)
        if (config := self._run_dir / "config.yaml").exists():
            shutil.copy(config, aside)
        for path in samples:
            shutil.move(path, aside)
        if later:
            (aside / self._metrics.name).write_bytes(b"".join(later))
            with atomic_write(self._metrics) as file:
                file.writelines(line for line in lines if _step_of(line) <= done)
        console.say(f"The metrics and samples from after step {done} are moved to {aside}.")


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
    """A line that was cut short or damaged belongs to no step that was kept."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError, RecursionError):
        return math.inf
