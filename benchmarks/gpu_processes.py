"""Processes with time limits for gpu_report.py. They run side by side, but one that is being timed runs alone."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TURN_SECONDS = 30.0


@dataclass
class Job:
    """A line of JSON that it prints is a message. After {"ready": ...}, it waits for a line and has its turn."""

    arguments: Sequence[str]  # Python's.
    log: Path
    on_message: Callable[[dict[str, Any]], None]
    on_end: Callable[[str | None], None]  # With what went wrong.
    seconds: float = float("inf")


class _Process:
    def __init__(self, job: Job, deadline: float) -> None:
        self.job, self.deadline = job, min(deadline, time.monotonic() + job.seconds)
        self.is_ready, self.messages, self._read = False, 0, 0
        paths = filter(None, [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        with job.log.open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            command = [sys.executable, "-u", *job.arguments]
            self.popen = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **streams)

    def poll(self) -> bool:
        """Pass on its messages, and say whether it has ended."""
        status, is_late = self.popen.poll(), time.monotonic() > self.deadline
        if ended := status is not None or is_late:
            self.signal(signal.SIGKILL)  # Its children too. Nothing waits, as a stuck driver may not let go.
        text = self.job.log.read_bytes()
        new, self._read = text[self._read : text.rfind(b"\n") + 1], text.rfind(b"\n") + 1
        for message in filter(None, map(_message, new.splitlines())):
            self.is_ready, self.messages = "ready" in message, self.messages + 1
            if not self.is_ready:
                self.job.on_message(message)
        if ended:
            last = text.decode(errors="replace").strip().rpartition("\n")[2][:300]
            self.job.on_end("out of time" if status is None else f"exit status {status}: {last}" if status else None)
        return ended

    def start_turn(self) -> None:
        with suppress(BrokenPipeError):
            self.popen.stdin.write(b"\n")  # type: ignore[union-attr]

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, number)


def run(jobs: Sequence[Job], at_once: int, seconds: float) -> None:
    """Start the jobs in order. After `seconds`, all have ended or been killed."""
    waiting, running, deadline = list(jobs), [], time.monotonic() + seconds
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                running.append(_Process(waiting.pop(0), deadline))
            time.sleep(0.05)
            running = [process for process in running if not process.poll()]
            if timed := next((process for process in running if process.is_ready), None):
                _give_turn(timed, running)
    finally:
        for process in running:
            process.signal(signal.SIGKILL)
    for job in waiting:
        job.on_end("not reached")


def _give_turn(timed: _Process, running: list[_Process]) -> None:
    """The others are paused until its next message, so that it has the GPU and the cores to itself."""
    others = [process for process in running if process is not timed]
    for process in others:
        process.signal(signal.SIGSTOP)
    time.sleep(0.3 if others else 0)  # Their queued kernels drain.
    deadline, timed.deadline = timed.deadline, min(timed.deadline, time.monotonic() + TURN_SECONDS)
    timed.start_turn()
    heard = timed.messages
    while timed.messages == heard and timed in running:
        time.sleep(0.05)
        if timed.poll():
            running.remove(timed)
    timed.deadline = deadline
    for process in others:
        process.signal(signal.SIGCONT)


def _message(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        return json.loads(line) if line.startswith(b'{"') else None
    return None
