"""Updates as programs, with inputs that are refilled in place and results that stay where they are."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.profiler import record_function

from gan_ddp.backend.torch_internals import add_each_
from gan_ddp.data import Samples
from gan_ddp.strategies.base import Gradients
from gan_ddp.strategies.tensors import flat_like
from gan_ddp.tasks.batch import Batch
from gan_ddp.training.phases import Phase
from gan_ddp.training.replay.comparison import Entry, Outcome, folded
from gan_ddp.training.replay.program import Program, Values
from gan_ddp.training.replay.tape import PlayedDraws, RecordingDraws, Tape
from gan_ddp.training.trainer import Trainer

GRAPH_LABEL = "replayed graph"


class Workspace:
    """The tensors that all updates share."""

    def __init__(self, trainer: Trainer, like: Samples) -> None:
        self.trainer, self.feed, self.weights = trainer, trainer.feed, trainer.strategy.weights
        self.samples = {name: each.clone() for name, each in like.items()}
        self.burn_in = like["target"].new_zeros((), dtype=torch.float64)
        self.gradients = {net: flat_like(list(weights.values())) for net, weights in self.weights.items()}

    def refill(self, samples: Samples) -> None:
        for name, ours in self.samples.items():
            ours.copy_(samples[name])


class Chain:
    """A phase, and the next if it works on the same batch. They are traced as one, as they may share G's forward."""

    def __init__(self, phases: list[Phase], workspace: Workspace) -> None:
        self.workspace, self.feed, self._batch = workspace, workspace.feed, workspace.trainer.batch
        self.updates = [Update(phase, stage, self) for stage, phase in enumerate(phases)]
        self.programs: dict[int, Program] = {}  # By the size of the micro-batch.
        self.values: dict[int, Values] = {}  # What each micro-batch hands on between the stages, by its first row.

    def eagerly(self, step: int, samples: Samples, burn_in: float) -> Iterator[Outcome]:
        """Each phase's results in turn, as the trainer's closures give them. This also records the draws."""
        previous: dict[int, Batch] = {}
        for update in self.updates:
            update.clear()
            for rows in self.feed.shard.micro_rows:
                update.tape = Tape()
                draws = self.feed.draws(step, update.phase.name, rows, partial(RecordingDraws, update.tape))
                mine = self.feed.shard.cut(samples, rows)
                previous[rows.start] = self._batch(update.phase, mine, draws, burn_in, previous.get(rows.start))
                update.add(update.differentiate(previous[rows.start]))
            yield update.results()

    def trace(self, step: int, rows: slice, state: list[Tensor]) -> Program:
        def function(inputs: list[Tensor]) -> list[list[Tensor]]:
            given = iter(inputs)
            burn_in, batch, results = next(given), None, []
            samples = {name: next(given) for name in self.workspace.samples}
            for update in self.updates:
                drawn = iter(list(islice(given, len(update.tape.calls))))
                draws = self.feed.draws(step, update.phase.name, rows, partial(PlayedDraws, update.tape, drawn))
                batch = self._batch(update.phase, samples, draws, burn_in, batch)
                results.append(update.differentiate(batch))
            return results

        self.seed(step)
        return Program(function, self.inputs(rows, self.draw()), state)

    def seed(self, step: int) -> None:
        for update in self.updates:
            update.tape.seed(self.feed.seed, step, update.phase.name)

    def draw(self) -> list[Tensor]:
        return [each for update in self.updates for each in update.tape.draw()]

    def inputs(self, rows: slice, drawn: Sequence[Tensor]) -> list[Tensor]:
        samples = self.feed.shard.cut(self.workspace.samples, rows)
        return [
            self.workspace.burn_in,
            *samples.values(),
            *(each[rows] for each in drawn),
        ]


class Update:
    """One phase's gradients, over all micro-batches."""

    def __init__(self, phase: Phase, stage: int, chain: Chain) -> None:
        self.phase, self.tape, self._stage, self._chain, self._workspace = phase, Tape(), stage, chain, chain.workspace
        self._weights = chain.workspace.weights[phase.net]
        self._flat, views = chain.workspace.gradients[phase.net]
        self._by_name = dict(zip(self._weights, views, strict=True))
        self._statistics: dict[str, Tensor] = {}
        self._row = self._flat.new_zeros(0)
        self._unused: set[str] = set()
        self.play: Callable[[], None] = self.compute  # A capture replaces it.

    def __call__(self, step: int, samples: Samples, burn_in: float) -> Gradients:
        if self.phase.new_reals:
            self._workspace.refill(samples)
        if self._stage == 0:
            self._workspace.burn_in.fill_(burn_in)
            self._chain.seed(step)
        self.play()
        return Gradients(self._by_name, self._statistics, self._flat)

    @property
    def generators(self) -> list[torch.Generator]:
        """Those that `compute` draws from."""
        return [] if self._stage else [each for update in self._chain.updates for each in update.tape.generators]

    def compute(self) -> None:
        """Only launches kernels on tensors that stay in place, so a CUDA graph can stand in for it."""
        with record_function(GRAPH_LABEL):
            chain = self._chain
            drawn = [] if self._stage else chain.draw()
            self.clear()
            for rows in chain.feed.shard.micro_rows:
                program = chain.programs[rows.stop - rows.start]
                if self._stage == 0:
                    chain.values[rows.start] = program.start(chain.inputs(rows, drawn))
                self.add(program.run(self._stage, chain.values[rows.start]))

    def differentiate(self, batch: Batch) -> list[Tensor]:
        """The gradients of the weights that are used, and then the statistics in one vector."""
        trainer = self._workspace.trainer
        loss, statistics = trainer.loss(self.phase, batch)
        scaled = trainer.strategy.loss_scales[self.phase.net].scale(loss)
        gradients = torch.autograd.grad(scaled, list(self._weights.values()), allow_unused=True)
        self._unused = {name for name, gradient in zip(self._weights, gradients, strict=True) if gradient is None}
        row = torch.stack(list(statistics.values()))
        if not self._statistics:
            self._row = torch.zeros_like(row)
            self._statistics = dict(zip(statistics, self._row, strict=True))
        return [*(gradient for gradient in gradients if gradient is not None), row]

    def clear(self) -> None:
        self._flat.zero_()
        self._row.zero_()

    def add(self, results: list[Tensor]) -> None:
        used = [view for name, view in self._by_name.items() if name not in self._unused]
        add_each_([*used, self._row], results)

    def results(self) -> Outcome:
        """What the last run gave."""
        gradients, statistics = (f"the {kind} of phase {self.phase.name}" for kind in ("gradients", "statistics"))
        outcome = {Entry(name, gradients): folded(gradient) for name, gradient in self._by_name.items()}
        # As one vector: alone, a mean of signs would jump whenever a logit near 0 is rounded the other way.
        return outcome | {Entry(", ".join(self._statistics), statistics): folded(self._row)}
