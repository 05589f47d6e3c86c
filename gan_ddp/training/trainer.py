"""The loop over steps, and one update."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.profiler import record_function

from gan_ddp.contracts import Observing, observes_batches
from gan_ddp.data import Samples
from gan_ddp.distributed.batch_norm import synchronised
from gan_ddp.distributed.draws import Draws, derive_seed, reseed
from gan_ddp.distributed.group import Group
from gan_ddp.objectives.objective import Objective
from gan_ddp.strategies.base import Gradients, Strategy
from gan_ddp.tasks.batch import Batch, Result
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.machine import Precision
from gan_ddp.training.phases import Phase
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.statistics import Statistics


@dataclass
class Trainer:
    nets: dict[str, nn.Module]  # Bare, and the frozen ones too. The strategy has the wrapped ones.
    phases: list[Phase]
    strategy: Strategy
    feed: Feed
    objective: Objective
    schedule: Schedule
    ema: AveragedGenerator
    guard: SkipGuard
    statistics: Statistics
    precision: Precision
    total_steps: float
    batch_norms: list[nn.Module]  # Those that take their statistics over all ranks.
    step: int = 0  # The last one that is complete.
    replayed: Mapping[str, Callable[[int, Samples, float], Gradients]] = field(default_factory=dict)  # By phase.
    _shared: dict[int, Batch] = field(default_factory=dict)  # The micro-batches for the next phase, by first row.

    @property
    def finished(self) -> bool:
        return self.strategy.progress(self.step) >= self.total_steps

    def steps(self) -> Iterator[int]:
        """Train to the end, and pause after each step."""
        while not self.finished:
            self.set_options(self.step)
            is_last = self.strategy.progress(self.step) + 1 >= self.total_steps
            if (step := self.strategy.begin_step(self.step + 1, is_last)) is None:
                return
            self.train_step(step)
            yield step

    def set_options(self, done: int) -> None:
        """Give the optimizers what is scheduled for the step after `done`."""
        position = self.strategy.progress(done) + 1
        self.strategy.set_options({net: self.schedule.options(net, position) for net in self.strategy.nets})

    def train_step(self, step: int) -> None:
        """Update D, then G, then the averages. The loop itself reads no value from the device."""
        group, workers = self.strategy.group, self.strategy.workers
        reseed(derive_seed(self.feed.seed, step, workers.rank if workers else 0), group.device)
        self.feed.seek(step)
        self.ema.release()
        position = self.strategy.progress(step - 1) + 1
        burn_in, stage = self.schedule.burn_in(position), self.schedule.stage(position)
        due = [phase for phase in self.phases if stage in phase.stages and step % phase.every == 0]
        for phase in due:
            with record_function(f"phase {phase.name}"), self.synchronising():
                self._update(phase, step, burn_in)
        with record_function("ema"):
            self._move_running_means(due)
            self.ema.update(step, burn_in)
            self.statistics.add(self.objective.advance_all(group, step, burn_in), samples=1)
        self.step = step

    def _move_running_means(self, done: list[Phase]) -> None:
        d_steps = sum(phase.net == "discriminator" and phase.every == 1 for phase in done)
        if d_steps and observes_batches(G := self.nets["generator"]):
            cast(Observing, G).update_means(d_steps * self.feed.shard.batch_size, self.strategy.group.sum_)

    def synchronising(self) -> AbstractContextManager[None]:
        """Only updates are synchronised, so that a callback may call a net on one rank."""
        return synchronised(self.batch_norms, self.strategy.workers or Group())

    def _update(self, phase: Phase, step: int, burn_in: float) -> None:
        with record_function("data"):
            samples = self.feed.next() if phase.new_reals else self.feed.latest  # This rank's rows of the batch.

        def closure(rows: slice) -> Result:
            mine, draws = self.feed.shard.cut(samples, rows), self.feed.draws(step, phase.name, rows)
            batch = self.batch(phase, mine, draws, burn_in, previous=self._shared.pop(rows.start, None))
            if phase.shares_fakes:
                self._shared[rows.start] = batch
            return self.loss(phase, batch)

        self.guard.before_update()  # It puts buffers back if the update is skipped.
        if program := self.replayed.get(phase.name):  # A trace of the same closures, and of their gradients.
            statistics, applied = self.strategy.apply(phase.name, phase.net, program(step, samples, burn_in))
        else:
            closures = [partial(closure, rows) for rows in self.feed.shard.micro_rows]
            # Backward, averaging and the optimizer's step: by default, in strategies/ddp.py.
            statistics, applied = self.strategy.update(phase.name, phase.net, closures)
        self.guard.after_update(phase.name.removesuffix("_alone"), applied)
        self.statistics.add_update(statistics, applied, samples=self.feed.shard.size or 1)  # A server has none.

    def batch(
        self, phase: Phase, samples: Samples, draws: Draws, burn_in: float | Tensor, previous: Batch | None
    ) -> Batch:
        """One micro-batch of real samples, with what G is given for them."""
        if phase.same_batch and previous is not None:  # It takes over the last phase's batch, and any fakes in it.
            return replace(previous, draws=draws)
        ranks = self.strategy.workers or Group()
        batch = Batch.of(samples, self.feed.conditional, draws=draws, burn_in=burn_in, group=ranks)
        batch = self.objective.task.prepare(self.nets["generator"], batch)  # It draws the latents.
        # Keeping G's graph for several micro-batches would undo what accumulation saves; G then runs again.
        if phase.shares_fakes and (phase.net == "generator" or len(self.feed.shard.micro_rows) == 1):
            with self.precision.autocast():
                return replace(batch, fakes=phase.operation.shared_fakes(batch))
        return batch

    def loss(self, phase: Phase, batch: Batch) -> Result:
        """One micro-batch's part of this rank's mean loss."""
        with record_function("forward"), self.precision.autocast():
            loss, statistics = phase.operation(batch)
        weight = len(batch.reals) / self.feed.shard.size
        return Result(loss * (weight * phase.every), {name: value * weight for name, value in statistics.items()})
