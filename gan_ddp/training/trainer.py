"""The loop: the phases of a step, and one update."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.profiler import record_function

from gan_ddp.config.schema import TrainConfig
from gan_ddp.contracts import ROLES, Observing, Role, observes_batches
from gan_ddp.data import Samples
from gan_ddp.distributed.batch_norm import synchronised
from gan_ddp.distributed.draws import Draws, derive_seed, reseed
from gan_ddp.distributed.group import Group
from gan_ddp.objectives.batch import Batch, Result
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.operations import DiscriminatorOperation, GeneratorOperation, PretrainingOperation
from gan_ddp.objectives.wrapped import unwrap
from gan_ddp.strategies.base import Gradients, Strategy
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.machine import Precision
from gan_ddp.training.schedules import Schedule
from gan_ddp.training.statistics import Statistics


@dataclass(frozen=True)
class Phase:
    """One update of one net."""

    name: str
    role: Role
    operation: nn.Module
    every: int = 1  # Runs on every such step, with its loss multiplied to make up for the others.
    new_reals: bool = False  # Otherwise it works on those of the phase before.
    same_batch: bool = False  # G is given what it was given in the phase before.
    keep_fakes: bool = False  # Leaves G's output in the batch, for a next phase with the `same_batch`.
    pretraining: bool = False  # Runs before D joins, and no other phase does.


def plan_phases(G: nn.Module, D: nn.Module, objective: Objective, config: TrainConfig) -> list[Phase]:
    """D's updates and G's, in either order, and then those of the lazy regularisers."""
    d_penalties = objective.regularizers_by_interval("discriminator")
    g_penalties = objective.regularizers_by_interval("generator")
    d_operation = partial(DiscriminatorOperation, G, D, augment=objective.augment, task=objective.task)
    g_operation = partial(GeneratorOperation, G, D, augment=objective.augment, task=objective.task)

    d_main = d_operation(objective.loss, d_penalties.pop(1, {}))
    d_phases = [Phase(f"d{turn + 1}", "discriminator", d_main, new_reals=True) for turn in range(config.d_steps)]
    g_phases = [Phase("g", "generator", g_operation(objective.loss, g_penalties.pop(1, {})), new_reals=True)]
    # Where one net's updates end and the other's begin, two phases may share their reals, and their fakes too.
    (*before, last), (first, *after) = (g_phases, d_phases) if config.g_first else (d_phases, g_phases)
    last = replace(last, keep_fakes=config.reuse_fakes)
    first = replace(first, new_reals=config.takes_extra_reals, same_batch=config.reuse_fakes)
    phases = [*before, last, first, *after]
    phases += [Phase(f"d_every_{k}", "discriminator", d_operation(None, lazy), k) for k, lazy in d_penalties.items()]
    phases += [Phase(f"g_every_{k}", "generator", g_operation(None, lazy), k) for k, lazy in g_penalties.items()]
    if config.pretrain_steps:
        alone = PretrainingOperation(G, D, task=objective.task)
        phases += [Phase("g_alone", "generator", alone, new_reals=True, pretraining=True)]
    return phases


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
    total_steps: float
    batch_norms: list[nn.Module]  # Those that take their statistics over all ranks.
    step: int = 0  # The last one that is complete.
    replayed: Mapping[str, Callable[[int, Samples, float], Gradients]] = field(default_factory=dict)  # By phase.
    _batches: dict[int, Batch] = field(default_factory=dict)  # The latest of each micro-batch, by its first row.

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
        self.strategy.set_options({role: self.schedule.options(role, position) for role in ROLES})

    def train_step(self, step: int) -> None:
        """Update D, then G, then the averages. The loop itself reads no value from the device."""
        group, workers = self.strategy.group, self.strategy.workers
        reseed(derive_seed(self.feed.seed, step, workers.rank if workers else 0), group.device)
        self.feed.seek(step)
        self.ema.release()
        position = self.strategy.progress(step - 1) + 1
        burn_in, pretraining = self.schedule.burn_in(position), self.schedule.is_pretraining(position)
        for phase in self.phases:
            if step % phase.every == 0 and phase.pretraining == pretraining:
                with record_function(f"phase {phase.name}"), self.synchronising():
                    self._update(phase, step, burn_in)
        with record_function("ema"):
            if observes_batches(G := unwrap(self.strategy.nets["generator"])):
                d_steps = sum(phase.role == "discriminator" and phase.every == 1 for phase in self.phases)
                cast(Observing, G).update_means(d_steps * self.feed.shard.batch_size, group.sum_)
            self.ema.update(step, burn_in)
            self.statistics.add(self.objective.advance_all(group, step, burn_in), samples=1)
        self.step = step

    def synchronising(self) -> AbstractContextManager[None]:
        """Only updates are synchronised, so that a callback may call a net on one rank."""
        return synchronised(self.batch_norms, self.strategy.workers or Group())

    def _update(self, phase: Phase, step: int, burn_in: float) -> None:
        with record_function("data"):
            samples = self.feed.next() if phase.new_reals else self.feed.latest  # This rank's rows of the batch.

        def closure(rows: slice) -> Result:
            mine, draws = self.feed.shard.cut(samples, rows), self.feed.draws(step, phase.name, rows)
            self._batches[rows.start] = self.batch(phase, mine, draws, burn_in, previous=self._batches.get(rows.start))
            return self.loss(phase, self._batches[rows.start])

        self.guard.before_update()  # It puts buffers back if the update is skipped.
        if program := self.replayed.get(phase.name):  # A trace of the same closures, and of their gradients.
            statistics, applied = self.strategy.apply(phase.name, phase.role, program(step, samples, burn_in))
        else:
            closures = [partial(closure, rows) for rows in self.feed.shard.micro_rows]
            # Backward, averaging and the optimizer's step: by default, in strategies/ddp.py.
            statistics, applied = self.strategy.update(phase.name, phase.role, closures)
        self.guard.after_update("g" if phase.pretraining else phase.name, applied)
        self.statistics.add_update(statistics, applied, samples=self.feed.shard.size or 1)  # A server has none.

    def batch(
        self, phase: Phase, samples: Samples, draws: Draws, burn_in: float | Tensor, previous: Batch | None
    ) -> Batch:
        """One micro-batch of real samples, with what G is given for them."""
        if phase.same_batch and previous is not None:  # It takes over the last phase's batch, and any fakes in it.
            fakes, previous.fakes = previous.fakes, None
            return replace(previous, draws=draws, fakes=fakes, keep_fakes=False)
        labels, ranks = samples.labels if self.feed.conditional else None, self.strategy.workers or Group()
        batch = Batch(samples.items, labels=labels, condition=samples.inputs, draws=draws, burn_in=burn_in, group=ranks)
        batch = self.objective.task.prepare(unwrap(self.strategy.nets["generator"]), batch)  # It draws the latents.
        # Keeping G's graph for several micro-batches would undo what accumulation saves; G then runs again.
        can_keep = phase.role == "generator" or len(self.feed.shard.micro_rows) == 1
        return replace(batch, keep_fakes=phase.keep_fakes and can_keep)

    def loss(self, phase: Phase, batch: Batch) -> Result:
        """One micro-batch's part of this rank's mean loss."""
        with record_function("forward"), self.precision.autocast():
            loss, statistics = phase.operation(batch)
        weight = len(batch.reals) / self.feed.shard.size
        return Result(loss * (weight * phase.every), {name: value * weight for name, value in statistics.items()})
