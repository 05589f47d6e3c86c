"""Making the programs at launch, and holding each form of them to the eager update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from gan_ddp.distributed.draws import private_randomness
from gan_ddp.distributed.global_mean import without_communication
from gan_ddp.objectives.augment.augmentation import AdaptiveAugmentation
from gan_ddp.training.phases import Phase
from gan_ddp.training.replay import comparison
from gan_ddp.training.replay.capture import capture
from gan_ddp.training.replay.comparison import NUDGED_RUNS, ROUNDINGS, Entry, Outcome
from gan_ddp.training.replay.freezing import (
    NotReplayable,
    refusing_python,
    require_alike,
    require_fixed_shapes,
    require_no_host_work,
)
from gan_ddp.training.replay.program import Program
from gan_ddp.training.replay.update import Chain, Update, Workspace
from gan_ddp.training.trainer import Trainer

# Tracing and checking differ in step, samples and burn-in, so that whatever a trace has frozen shows.
_TRACED_STEP, _TRACED_BURN_IN, _CHECKED_STEP, _CHECKED_BURN_IN = -1, 0.1, -2, 0.9


class Tracer:
    """`phases` are on the bare nets. No method leaves a trace in the run's state."""

    def __init__(self, trainer: Trainer, phases: list[Phase], all_ours: bool) -> None:
        self._trainer, self._all_ours, self._device = trainer, all_ours, trainer.precision.device
        self.parts = parts_of(trainer)
        size = trainer.feed.shard.batch_size
        self._traced_samples, self._checked_samples = (trainer.feed.batches.at(at) for at in (0, size))
        self._workspace = Workspace(trainer, self._traced_samples)
        groups: list[list[Phase]] = []
        for phase in phases:
            groups += [[*groups.pop(), phase] if phase.same_batch else [phase]]
        self._chains = [Chain(group, self._workspace) for group in groups]
        precision = trainer.precision.name
        self._rounding = ROUNDINGS["tf32" if (precision, self._device.type) == ("fp32", "cuda") else precision]
        self._expected: list[Outcome] = []  # One for each nudge.

    @property
    def updates(self) -> list[Update]:
        return [update for chain in self._chains for update in chain.updates]

    @property
    def programs(self) -> list[Program]:
        return list({program: None for chain in self._chains for program in chain.programs.values()})

    @property
    def communicates(self) -> bool:
        mean = torch.ops.gan_ddp.mean_over_ranks.default
        return any(node.target is mean for program in self.programs for node in program.calls)

    def run_eagerly(self) -> None:
        def watched() -> list[Outcome]:
            with nullcontext() if self._all_ours else refusing_python(self.parts):
                return self._eager()

        self._expected = [self._outcome(watched, 0)]

    def trace(self) -> None:
        known: dict[tuple[object, ...], Program] = {}  # D's steps share one.
        for chain in self._chains:
            for rows in self._trainer.feed.shard.micro_rows:
                key = (rows.stop - rows.start, *(update.phase.operation for update in chain.updates))
                if key not in known:
                    known[key] = self._trace(chain, rows)
                chain.programs[rows.stop - rows.start] = known[key]

    def compile(self) -> None:
        for program in self.programs:
            program.compile()

    def capture(self) -> None:
        """Under other seeds than the check's, so that one frozen into a graph shows."""
        for program in self.programs:
            require_no_host_work(program)
        self._measure_rounding()  # Later, eager runs would need room beside the graphs, and replace their generators.
        for chain in self._chains:
            chain.seed(_TRACED_STEP)
        with self._undone(seed=1):
            capture(self.updates)

    def check(self) -> float:
        """Run the updates as they now are. Returns their relative difference from the eager ones."""
        found = [self._outcome(self._replayed, 0)]
        if comparison.find_difference(found, self._expected[:1], self._rounding):  # One run cannot tell why.
            self._measure_rounding()
            found += [self._outcome(self._replayed, nudge) for nudge in range(1, NUDGED_RUNS)]
            if difference := comparison.find_difference(found, self._expected, self._rounding):
                raise NotReplayable(difference)
        return comparison.overall_error(found[0], self._expected[0])

    def _measure_rounding(self) -> None:
        self._expected += [self._outcome(self._eager, nudge) for nudge in range(len(self._expected), NUDGED_RUNS)]

    def _eager(self) -> list[Outcome]:
        stages = (chain.eagerly(_CHECKED_STEP, self._checked_samples, _CHECKED_BURN_IN) for chain in self._chains)
        return [results for stage in stages for results in stage]

    def _replayed(self) -> Iterator[Outcome]:
        self._workspace.refill(self._traced_samples)
        for update in self.updates:
            update(_CHECKED_STEP, self._checked_samples, _CHECKED_BURN_IN)
            yield update.results()

    def _outcome(self, run: Callable[[], Iterable[Outcome]], nudge: int) -> Outcome:
        weights = [weight for some in self._workspace.weights.values() for weight in some.values()]
        with comparison.nudged(weights, self._rounding.nudge, nudge), self._undone():
            outcome = {entry: tensor for results in run() for entry, tensor in results.items()}
            for role, part in self.parts.items():
                for name, buffer in part.named_buffers():
                    outcome[Entry(name, f"the {role}'s buffers")] = comparison.folded(buffer)
        return outcome

    @contextmanager
    def _undone(self, seed: int = 0) -> Iterator[None]:
        """Meanwhile the loss scale is 1 and ADA is half on: an overflow, or a probability of 0, would hide faults."""
        factors = [scale.factor for scale in self._trainer.strategy.loss_scales.values()]
        before = [(tensor, tensor.clone()) for tensor in [*self._state(nn.Module.buffers), *factors]]
        try:
            for factor in factors:
                factor.fill_(1)
            if isinstance(augment := self._trainer.objective.augment, AdaptiveAugmentation):
                augment.p.fill_(0.5)
            # cuDNN tunes for each thread anew, and CUDA's backward passes would have a thread that a program has not.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, private_randomness(seed, self._device), without_communication(), torch.enable_grad():
                yield
        finally:
            for tensor, saved in before:
                tensor.copy_(saved)

    def _trace(self, chain: Chain, rows: slice) -> Program:
        state = self._state(nn.Module.parameters) + self._state(nn.Module.buffers)
        self._workspace.refill(self._traced_samples)
        self._workspace.burn_in.fill_(_TRACED_BURN_IN)
        with self._undone():
            program = chain.trace(_TRACED_STEP, rows, state)
            require_fixed_shapes(program)
            if not self._all_ours:
                self._workspace.refill(self._checked_samples)
                self._workspace.burn_in.fill_(_CHECKED_BURN_IN)
                require_alike(program, chain.trace(_CHECKED_STEP, rows, state))
        return program

    def _state(self, kind: Callable[[nn.Module], Iterable[Tensor]]) -> list[Tensor]:
        return list({id(tensor): tensor for part in self.parts.values() for tensor in kind(part)}.values())


def parts_of(trainer: Trainer) -> dict[str, nn.Module]:
    return {**trainer.nets, "objective": trainer.objective}
