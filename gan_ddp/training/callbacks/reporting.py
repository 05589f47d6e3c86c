"""Callbacks that measure the training statistics, and write what was measured."""

import time
from collections.abc import Iterable

import torch

from gan_ddp import console
from gan_ddp.evaluation.health import DominanceWatch
from gan_ddp.storage.runs.journal import Journal
from gan_ddp.strategies.base import short_name
from gan_ddp.training.callbacks.scoring import Scorer
from gan_ddp.training.loop import Loop

ALWAYS_LOGGED = {"images_per_second", "skipped_updates"}


class Meter:
    """Means over all ranks, every so many steps and at the last."""

    def __init__(self, every: int) -> None:
        self._every = every

    def on_start(self, loop: Loop) -> None:
        self._timed_step, self._timed_at = loop.step, time.perf_counter()

    def on_step(self, loop: Loop) -> None:
        trainer, due = loop.trainer, loop.step % self._every == 0
        if not (due or loop.at_last_step) or "lr/g" in loop.metrics.measured:
            return
        trainer.guard.check(loop.step)
        means = trainer.statistics.means(loop.group)
        now, speed = time.perf_counter(), {}
        if steps := loop.step - self._timed_step:  # None, if this launch has only finished an evaluation.
            speed["images_per_second"] = loop.group.share(
                steps * trainer.feed.shard.batch_size / (now - self._timed_at)
            )
        self._timed_step, self._timed_at = loop.step, now
        rates = {f"lr/{short_name(role)}": options["lr"] for role, options in trainer.strategy.options.items()}
        if loop.group.device.type == "cuda":
            means["peak_gpu_bytes"] = max(loop.group.gather(torch.cuda.max_memory_allocated()))
        loop.metrics.report(means | rates | trainer.strategy.counters | speed, due)
        if due:
            trainer.statistics.clear()

    on_evaluation = on_step  # An evaluation may make this step the last.


class Recorder:
    """Writes to the run folder and the screen. Only the leader has a `journal`."""

    def __init__(self, journal: Journal | None, bar: console.Task, scorer: Scorer | None) -> None:
        self._journal, self._bar, self._scorer = journal, bar, scorer
        self._dominance = DominanceWatch()
        self._written: dict[str, float] = {}

    def on_step(self, loop: Loop) -> None:
        self._written = {}
        self.on_end(loop)
        self._bar.advance(
            note=_summary(loop.metrics.measured) if "images_per_second" in loop.metrics.measured else None
        )

    def on_end(self, loop: Loop) -> None:
        new = {name: value for name, value in loop.metrics.measured.items() if name not in self._written}
        if new and not loop.is_unscored:
            self._written |= new
            loop.group.on_leader(lambda: self._write(new, loop.step))
        media, loop.metrics.media = loop.metrics.media, {}
        if self._journal:
            for step, name in sorted(media):
                self._journal.add_logged(name, media[step, name], step)

    def _write(self, metrics: dict[str, float], step: int) -> None:
        assert self._journal is not None
        scorer = self._scorer if self._scorer and self._scorer.metric in metrics else None
        self._journal.add_metrics(metrics, step, scorer.protocol if scorer else None)
        if scorer:
            console.say(f"Step {step}: {', '.join(_score(name, metrics) for name in scorer.headline)}.")
        if "loss/d" in metrics:
            warn(self._journal, self._dominance.update(metrics), step)


def names_logged_for(nets: Iterable[str]) -> set[str]:
    return ALWAYS_LOGGED | {f"{kind}/{short_name(net)}" for net in nets for kind in ("grad_norm", "lr")}


def warn(journal: Journal, message: str | None, step: int) -> None:
    if message is not None:
        console.warn(f"Step {step}: {message}")
        journal.add_text("warnings", message, step)


def _score(name: str, metrics: dict[str, float]) -> str:
    plain = metrics.get(name.replace("eval/", "eval/baseline_"))
    return f"{name} is {metrics[name]:.4g}" + ("" if plain is None else f" (baseline {plain:.4g})")


def _summary(metrics: dict[str, float]) -> str:
    losses = [f"{name} {value:.3f}" for name, value in metrics.items() if name.startswith("loss/")]
    speed = metrics["images_per_second"]
    return "  ".join([f"{speed:,.{0 if speed >= 10 else 2}f} images/s", *losses])
