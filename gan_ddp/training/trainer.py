"""The loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch.profiler import record_function

from gan_ddp.distributed.draws import derive_seed, reseed
from gan_ddp.objectives.batch import Batch, Result
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.base import Strategy
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.machine import Precision
from gan_ddp.training.phases import Phase
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.statistics import Statistics


class Observer(Protocol):
    """Logs, evaluates or saves. It is called on all ranks, so it may use collectives."""

    def after_step(self, step: int, last: bool) -> None: ...


@dataclass
class Trainer:
    phases: list[Phase]
    strategy: Strategy
    feed: Feed
    objective: Objective
    schedule: Schedule
    ema: AveragedGenerator
    guard: SkipGuard
    statistics: Statistics
    precision: Precision
    seed: int
    step: int = 0  # The last one that is complete.

    def run(self, observers: Sequence[Observer], wants_to_stop: Callable[[], bool]) -> None:
        for step in self.strategy.steps(self.step):
            self.train_step(step)
            for observer in observers:
                observer.after_step(step, last=self.strategy.finished(step))
            if self.strategy.group.any(wants_to_stop()):
                break

    def train_step(self, step: int) -> None:
        """Update D, then G. Nothing in here waits for the device."""
        group, workers = self.strategy.group, self.strategy.workers
        reseed(derive_seed(self.seed, step, workers.rank if workers else 0), group.device)
        self.feed.seek(step)
        burn_in = self.schedule.burn_in(self.strategy.scheduled_step(step))
        for phase in self.phases:
            if step % phase.every == 0:
                with record_function(f"phase {phase.name}"):
                    self._run_phase(phase, burn_in)
        with record_function("ema"):
            self.ema.update(step, burn_in)
        self.statistics.add(self.objective.advance_all(group, step, burn_in), samples=1)
        self.step = step

    def _run_phase(self, phase: Phase, burn_in: float) -> None:
        with record_function("data"):
            closures = [partial(self._loss, phase, batch) for batch in self.feed.next(phase, burn_in)]
        self.guard.before_update()
        statistics, applied = self.strategy.update(phase.name, phase.role, closures)
        self.guard.after_update(phase.name, applied)
        samples = self.feed.share.size or 1  # A server has no samples, but has statistics of its own.
        self.statistics.add(statistics, samples, valid=applied)
        self.statistics.add({"skipped_updates": ~applied}, samples)

    def _loss(self, phase: Phase, batch: Batch) -> Result:
        with record_function("forward"), self.precision.autocast():
            loss, statistics = phase.operation(batch)
        weight = len(batch.reals) / self.feed.share.size
        return Result(loss * (weight * phase.every), {name: value * weight for name, value in statistics.items()})
