"""Making the programs at launch, and holding each form of them to the eager update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from gan_ddp.contracts import ROLES
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.distributed.global_mean import without_communication
from gan_ddp.objectives.augmentation import AdaptiveAugmentation
from gan_ddp.objectives.wrapped import unwrap
from gan_ddp.training.replay.capture import capture
from gan_ddp.training.replay.freezing import NotReplayable, refusing_python, require_alike, require_fixed_shapes
from gan_ddp.training.replay.program import Program
from gan_ddp.training.replay.update import Chain, Update, Workspace
from gan_ddp.training.trainer import Phase, Trainer

# Relative errors. A compiler rounds at other places, which in half precision flips many a ReLU.
_TOLERANCE = {"fp64": 1e-9, "fp32": 1e-4, "tf32": 1e-2, "bf16": 5e-2, "fp16": 5e-2}
_COMPILED_TOLERANCE = {"fp64": 1e-6, "fp32": 1e-2, "tf32": 5e-2, "bf16": 0.3, "fp16": 0.3}
# Tracing and checking differ in step, samples and burn-in, so that whatever a trace has frozen shows.
_TRACED_STEP, _TRACED_BURN_IN, _CHECKED_STEP, _CHECKED_BURN_IN = -1, 0.1, -2, 0.9


class Rehearsal:
    """`phases` are on the bare nets. No method leaves a trace in the run's state."""

    def __init__(self, trainer: Trainer, phases: list[Phase], own_parts: bool) -> None:
        self._trainer, self._own_parts, self._device = trainer, own_parts, trainer.precision.device
        self.parts = parts_of(trainer)
        size = trainer.feed.shard.batch_size
        self._traced_samples, self._checked_samples = (trainer.feed.batches.samples_at(at) for at in (0, size))
        self._workspace = Workspace(trainer, self._traced_samples)
        groups: list[list[Phase]] = []
        for phase in phases:
            groups += [[*groups.pop(), phase] if phase.same_batch else [phase]]
        self._chains = [Chain(group, self._workspace) for group in groups]
        self._compiled = False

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
        with self._undone(), nullcontext() if self._own_parts else refusing_python(self.parts):
            stages = (chain.eagerly(_CHECKED_STEP, self._checked_samples, _CHECKED_BURN_IN) for chain in self._chains)
            self._expected = self._outcome(results for stage in stages for results in stage)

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
        self._compiled = True

    def capture(self) -> None:
        """Under other seeds than the check's, so that one frozen into a graph shows."""
        for chain in self._chains:
            chain.seed(_TRACED_STEP)
        with self._undone(seed=1):
            capture(self.updates)

    def check(self) -> float:
        """Run the updates as they now are. Returns their largest relative difference from the eager ones."""

        def replayed() -> Iterator[list[Tensor]]:
            for update in self.updates:
                update(_CHECKED_STEP, self._checked_samples, _CHECKED_BURN_IN)
                yield update.results()

        self._workspace.refill(self._traced_samples)
        with self._undone():
            outcome = self._outcome(replayed())
        errors = {name: _relative_error(outcome[name], expected) for name, expected in self._expected.items()}
        precision = self._trainer.precision.name
        precision = "tf32" if precision == "fp32" and self._device.type == "cuda" else precision
        for name, error in errors.items():
            if not error <= (_COMPILED_TOLERANCE if self._compiled else _TOLERANCE)[precision]:
                raise NotReplayable(f"{name} differ from the eager update's by {error:.2g} of their size")
        return max(errors.values())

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
            with private_randomness(seed, self._device), without_communication(), torch.enable_grad():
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
            if not self._own_parts:
                self._workspace.refill(self._checked_samples)
                self._workspace.burn_in.fill_(_CHECKED_BURN_IN)
                require_alike(program, chain.trace(_CHECKED_STEP, rows, state))
        return program

    def _state(self, kind: Callable[[nn.Module], Iterable[Tensor]]) -> list[Tensor]:
        return list({id(tensor): tensor for part in self.parts.values() for tensor in kind(part)}.values())

    def _outcome(self, results: Iterable[list[Tensor]]) -> dict[str, Tensor]:
        outcome = {}
        for update, (gradients, statistics) in zip(self.updates, results, strict=True):
            outcome[f"the gradients of phase {update.phase.name}"] = gradients
            outcome[f"the statistics of phase {update.phase.name}"] = statistics
        for name, part in self.parts.items():
            for kind, is_float in (("buffers", True), ("counters", False)):  # Large counts would drown the rest.
                if buffers := [
                    each.flatten().cpu().double() for each in part.buffers() if each.is_floating_point() == is_float
                ]:
                    outcome[f"the {name}'s {kind}"] = torch.cat(buffers)
        return outcome


def parts_of(trainer: Trainer) -> dict[str, nn.Module]:
    return {**{role: unwrap(trainer.strategy.nets[role]) for role in ROLES}, "objective": trainer.objective}


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = (each.nan_to_num(1e6, 1e6, -1e6) for each in (found, expected))
    return (torch.dist(found, expected) / expected.norm().clamp(min=1e-12)).item()
