"""Launching and reading runs, for the scripts in this folder."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gan_ddp.storage.runs.checkpoint_file import list_checkpoints, read_checkpoint

ROOT = Path(__file__).parents[1]
TRAIN = str(ROOT / "train.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


class Measured(NamedTuple):
    lines: list[dict[str, Any]]
    peak_bytes: float  # Of the hungriest rank: on its GPU if it has one, else resident.

    def median(self, key: str = "images_per_second") -> float:
        """Leaves out the first line, which includes warming up."""
        return statistics.median(line[key] for line in self.lines[1:])


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    return (
        [json.loads(line) for line in path.read_text().splitlines(True) if line.endswith("\n")] if path.exists() else []
    )


def measure(arguments: Sequence[str], ranks: int) -> Measured:
    """Run a script under torchrun, in a run folder that is thrown away."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", *arguments, f"run.dir={folder}"]
        launcher = subprocess.Popen(command, stdout=log, stderr=log)
        _, launcher.returncode, usage = os.wait4(launcher.pid, 0)
        if launcher.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
        lines = read_metrics(Path(folder))
    return Measured(lines, lines[-1].get("peak_gpu_bytes", usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)))


def report(config: Any, line: dict[str, Any]) -> None:
    """Add a line to the `metrics.jsonl` that `measure` reads."""
    if torch.cuda.is_initialized():
        line["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
    if os.environ.get("RANK", "0") == "0":
        Path(config.run.dir).mkdir(parents=True, exist_ok=True)
        with (Path(config.run.dir) / "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)


def step_seconds(trainer: Any, steps: int) -> float:
    start = time.perf_counter()
    for _ in itertools.islice(trainer.steps(), steps):
        pass
    trainer.guard.check(trainer.step)  # Waits for the device.
    return (time.perf_counter() - start) / steps


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare_runs(first: Path, second: Path) -> str:
    """Exit unless the last and best checkpoints, the grids, and the logs but for their speeds, are identical."""
    states = [
        [read_checkpoint(path) for path in [list_checkpoints(run)[-1], *run.glob("checkpoints/best*")]]
        for run in (first, second)
    ]
    grids = [{path.name: path.read_bytes() for path in run.glob("samples/*")} for run in (first, second)]
    tensors = 0

    def same(a: Any, b: Any) -> bool:
        nonlocal tensors
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(
                same(a[key], b[key]) for key in a.keys() - {"config", "images_per_second"}
            )
        if isinstance(a, list):
            return len(a) == len(b) and all(map(same, a, b))
        tensors += torch.is_tensor(a)
        return torch.equal(a, b) if torch.is_tensor(a) else repr(a) == repr(b)

    if not same(*states):
        raise SystemExit("FAILED: the checkpoints differ.")
    if not same(read_metrics(first), read_metrics(second)):
        raise SystemExit("FAILED: metrics.jsonl differs.")
    if grids[0] != grids[1]:
        raise SystemExit("FAILED: the sample grids differ.")
    return (
        f"all {tensors} tensors of steps {[state['step'] for state in states[0]]}, {len(grids[0])} grids and "
        f"{len(read_metrics(first))} log lines are identical"
    )
