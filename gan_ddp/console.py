"""Messages and progress for people. Outside a notebook they go to standard error, and only rank 0 speaks."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from gan_ddp import notebook
from gan_ddp.errors import printable

rank_zero_only.rank = int(os.environ.get("RANK", "0"))  # type: ignore[attr-defined]

IN_NOTEBOOK = Console().is_jupyter
# A notebook paints standard error red, and would not wrap the lines of Rich's HTML.
_console = Console(
    stderr=not IN_NOTEBOOK, force_jupyter=False, highlight=False, markup=False, emoji=False, soft_wrap=True
)
_SECONDS_BETWEEN_PLAIN_LINES = 10.0


def set_rank(rank: int) -> None:
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


class _Forgiving:
    """A stream that goes to the null device once it cannot be written."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Or the text left in its buffer would fail again as Python exits, and change the exit status.
            with suppress(OSError), Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def outliving_readers() -> Iterator[None]:
    """A closed pipe, a closed terminal or a full log file loses what is printed, by us or a user, and nothing else."""
    out, err = (stream and _Forgiving(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield
    if out:
        out.flush()


@rank_zero_only
@outliving_readers()
def say(message: str) -> None:
    _console.print(printable(message))


@rank_zero_only
@outliving_readers()
def warn(message: str) -> None:
    _console.print(f"warning: {printable(message)}", style="yellow")


@outliving_readers()
def report_error(message: str) -> None:
    _console.print(f"error: {printable(message)}", style="red")


def show(result: str) -> None:
    """What a command was asked for, on standard output."""
    print(printable(result))


@contextmanager
def silenced() -> Iterator[None]:
    was_quiet, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = was_quiet


@contextmanager
def stage(doing: str) -> Iterator[None]:
    """Say what is about to take time, and how much it took if that was long."""
    say(f"{doing}...")
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= 2:
        say(f"  took {seconds:.0f} s")


class Task:
    """One row of the progress display; without a terminal or a notebook, a plain line now and then."""

    def __init__(self, description: str, total: int, done: int, bars: Progress | None) -> None:
        self._description, self._total, self._bars = description, total, bars
        self._done = self._done_at_start = done
        self._started = self._printed = time.monotonic()
        if bars is not None:
            self._row = bars.add_task(printable(description), total=total, completed=done, note="")

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        """Count work as done. A note replaces the text beside the bar, and always earns a plain line."""
        self._done += amount
        if self._bars is not None:
            if note is not None:
                self._bars.update(self._row, note=printable(note))
            self._bars.advance(self._row, amount)
        elif note is not None or time.monotonic() - self._printed > _SECONDS_BETWEEN_PLAIN_LINES:
            self._printed = time.monotonic()
            pace = (self._printed - self._started) / max(self._done - self._done_at_start, 1)
            left = timedelta(seconds=round(pace * max(self._total - self._done, 0)))
            say("  ".join(filter(None, [f"{self._description} {self._done}/{self._total}", note, f"{left} left"])))

    def remove(self) -> None:
        if self._bars is not None:
            self._bars.remove_task(self._row)


_shared_bars = (notebook.Bars if IN_NOTEBOOK else Progress)(
    TextColumn("{task.description}", markup=False),
    BarColumn(bar_width=20),
    MofNCompleteColumn(),
    TimeRemainingColumn(),
    TextColumn("{task.fields[note]}", markup=False, table_column=Column()),  # It wraps, and leaves the bar its room.
    console=_console,
    refresh_per_second=4,
    redirect_stdout=False,
)


@contextmanager
def progress(description: str, total: int, done: int = 0, keep: bool = False) -> Iterator[Task]:
    """Show progress while the block runs. Blocks may nest. A notebook may `keep` the bar, with a picture below it."""
    drawn = (_console.is_terminal or IN_NOTEBOOK) and rank_zero_only.rank == 0  # type: ignore[attr-defined]
    outermost = drawn and not _shared_bars.tasks
    task = Task(description, total, done, _shared_bars if drawn else None)
    if outermost:
        _shared_bars.start()
    try:
        if keep and drawn and isinstance(_shared_bars, notebook.Bars):
            _shared_bars.keep()
        yield task
    finally:
        if outermost:
            _shared_bars.stop()
        task.remove()


@rank_zero_only
def illustrate(path: Path | None) -> None:
    """In a notebook, show a picture: in place of the last one below a bar that is kept, or else by itself."""
    if path is not None and isinstance(_shared_bars, notebook.Bars):
        with suppress(OSError):  # A picture is not worth a run.
            _shared_bars.illustrate(path)
