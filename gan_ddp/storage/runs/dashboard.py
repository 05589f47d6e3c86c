"""What TensorBoard shows of a run: its opening view, its charts and its hyperparameters."""

import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from gan_ddp.config.stored import flatten
from gan_ddp.storage.runs.event_files import cut_after
from gan_ddp.storage.runs.folder import append, unused

# TensorBoard opens on the first two groups of tags, and HParams on the first five scalars. Capitals sort first, so
# what should be seen first is written a second time under one.
_HEADLINES = {"samples": "Images/generated", "reals": "Images/real", "loss/d": "Losses/d", "loss/g": "Losses/g"}
_HEADLINE_SCORE = re.compile(r"eval/(?!baseline_|(?:precision|recall|density|kid|inception_score)$)(.+)")
_SHARED_CHARTS = {
    "Training": {
        "Losses": ["^loss/[dg]$"],
        "D's scores": ["^score/real", "^score/fake"],
        "Augmentation probability": ["^augment/p$"],
        "Gradient norms": ["^grad_norm/"],
        "Learning rates": ["^lr/"],
        "Images a second": ["^images_per_second"],
    },
    "Quality": {"Fidelity and variety": ["^eval/(precision|recall|coverage)$"]},
}
# Their scales differ, so each of the other tags in these groups has a chart of its own.
_SECTION_OF_GROUP = {"loss": "Training", "penalty": "Training", "eval": "Quality"}
# These change nothing that is learnt, and would take the place of columns that do.
_BOOKKEEPING = ("run.dir", "log.", "checkpoint.", "eval.every")


class Dashboard:
    def __init__(self, folder: Path, done: int, config_text: str) -> None:
        folder.mkdir(exist_ok=True)
        self.last_steps = cut_after(folder, done)
        self._tags = set(self.last_steps)
        _write_hyperparameters(folder, yaml.safe_load(config_text))
        self._path = unused(folder / f"events.out.tfevents.{int(time.time()):010d}.{os.getpid()}")
        self._layout: dict[str, Any] = {}
        # A TensorBoard that is already running with the slow loader drops the lost steps when it meets this.
        self._write([Event(session_log={"status": "START"}, step=done + 1, wall_time=time.time())])

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self._tags.update(scalars)
        if (layout := _layout(self._tags)) != self._layout:
            self._layout = layout
            self._add([summary.custom_scalars(layout)], step)
        self._add([summary.scalar(tag, value) for tag, value in scalars.items()], step)

    def add_picture(self, tag: str, picture: Tensor, step: int) -> None:
        self._add([summary.image(tag, picture, dataformats="CHW")], step)

    def add_sound(self, tag: str, samples: Tensor, rate: int, step: int) -> None:
        self._add([summary.audio(tag, samples.nan_to_num().clamp(-1, 1), rate)], step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add([summary.text(tag, text)], step)

    def _add(self, summaries: list[Summary], step: int) -> None:
        events = [Event(summary=entry, step=step, wall_time=time.time()) for entry in summaries]
        self._write(each for event in events for each in (event, *_headlines(event)))

    def _write(self, events: Iterable[Event]) -> None:
        """TensorBoard's own writer has a thread, which one failed write ends for good."""
        is_new = not (self._path.exists() and self._path.stat().st_size)
        append(self._path, _records([Event(wall_time=time.time(), file_version="brain.Event:2")] * is_new + [*events]))


def _records(events: list[Event]) -> bytes:
    writer = RecordWriter(content := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


def _headlines(event: Event) -> Iterator[Event]:
    for value in event.summary.value:
        if headline := _headline(value.tag):
            copy = Event(summary=Summary(value=[value]), step=event.step, wall_time=event.wall_time)
            copy.summary.value[0].tag = headline
            yield copy


def _headline(tag: str) -> str | None:
    score = _HEADLINE_SCORE.fullmatch(tag)
    return f"Quality/{score[1]}" if score else _HEADLINES.get(tag)


def _layout(tags: set[str]) -> dict[str, Any]:
    """The *Custom Scalars* tab, with no chart that would be empty."""
    layout: dict[str, Any] = {section: {} for section in _SHARED_CHARTS}
    others = set(tags)
    for section, charts in _SHARED_CHARTS.items():
        for title, patterns in charts.items():
            if lines := {tag for tag in tags if re.match("|".join(patterns), tag)}:
                layout[section][title] = ["Multiline", patterns]
                others -= lines
    for tag in sorted(others):
        if (group := tag.partition("/")[0]) in _SECTION_OF_GROUP:
            title = tag.replace("eval/baseline_", "eval/")
            _, patterns = layout[_SECTION_OF_GROUP[group]].setdefault(title, ["Multiline", []])
            patterns.append(f"^{re.escape(tag)}$")
    return {section: charts for section, charts in layout.items() if charts}


def _write_hyperparameters(folder: Path, config: dict[str, Any]) -> None:
    """TensorBoard keeps the first set that it reads, so they have a file of their own, which each launch replaces."""
    settings = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in flatten(config).items()
        if value is not None and not key.startswith(_BOOKKEEPING)
    }
    # Without the experiment's summary, TensorBoard finds the columns itself, and shows those in which runs differ.
    _, session, _ = summary.hparams(settings, {})
    # The name sorts first, because the slow loader watches only the last file for more.
    (folder / "events.out.tfevents.0.hparams").write_bytes(_records([Event(wall_time=time.time(), summary=session)]))
