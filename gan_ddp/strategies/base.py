"""What the loop asks of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import Config
from gan_ddp.distributed.group import Group
from gan_ddp.objectives.batch import Result, Role
from gan_ddp.strategies.loss_scale import LossScale
from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.stepping import GuardedOptimizer
from gan_ddp.strategies.tensors import take_gradients

# Computes one micro-batch's loss, weighted so that a rank's losses add up to its mean loss.
Closure = Callable[[], Result]
ROLES: tuple[Role, Role] = ("generator", "discriminator")


class Outcome(NamedTuple):
    statistics: dict[str, Tensor]
    applied: Tensor  # False if the gradient was not finite. The same on all ranks of the group.


@dataclass(frozen=True)
class Plan:
    """The run, as far as a strategy needs to know it."""

    steps: int
    optimizers: dict[Role, OptimizerFactory]
    options: Callable[[Role, float], dict[str, Any]]  # An optimizer's scheduled options at a step.
    scale_loss: bool
    objective: nn.Module
    stop_requested: Callable[[], bool]
    name: str  # Tells this run from others.
    identity: str  # Equal in processes that may train together.


class Strategy(ABC):
    """Owns the whole update: backward, synchronisation and the optimizer's step."""

    statistic_names: ClassVar[set[str]] = set()  # Its own, which a plateau schedule may follow.

    def __init__(self, world: Group) -> None:
        self.group = world  # The ranks that log, evaluate, checkpoint and stop together.
        self.workers: Group | None = world  # The ranks that split a batch; None on a server.
        self.worker_count = world.size
        self.keeps_records = True  # Whether `group` owns the run folder.
        self.counters: dict[str, int] = {}  # Logged as they stand.
        self.nets: dict[Role, nn.Module] = {}
        self.optimizers: dict[Role, GuardedOptimizer] = {}

    def check(self, config: Config, micro_batches: int) -> None:  # noqa: B027
        """Refuse a configuration that this strategy cannot train."""

    def wrap(self, net: nn.Module, has_unused_parameters: bool) -> nn.Module:
        """The net as the operations should call it. All ranks leave with the leader's weights."""
        self.group.broadcast_([*net.parameters(), *net.buffers()])
        return net

    def build_optimizers(self, generator: nn.Module, discriminator: nn.Module, plan: Plan) -> None:
        self.nets, self.plan = {"generator": generator, "discriminator": discriminator}, plan
        self.loss_scales = {role: LossScale(plan.scale_loss, self.group.device) for role in ROLES}
        self.options = {role: plan.options(role, 1) for role in ROLES}
        self.optimizers = {role: self._build_optimizer(role) for role in ROLES if self._holds_optimizers()}

    def steps(self, done: int) -> Iterator[int]:
        """The numbers of the steps that this process runs. Each one's learning rates are set before it is yielded."""
        while not self.finished(done):
            done += 1
            self._schedule(self.scheduled_step(done))
            yield done

    def scheduled_step(self, step: int) -> float:
        """Where the step that is running stands in the schedule."""
        return step

    def finished(self, done: int) -> bool:
        return done >= self.plan.steps

    @abstractmethod
    def update(self, phase: str, role: Role, closures: Sequence[Closure]) -> Outcome:
        """Update one net from the closures of all workers."""

    def state_dict(self) -> dict[str, Any]:
        """The same form under every strategy. All ranks of the group call it, and the leader's is whole."""
        return {
            "optimizers": {role: optimizer.state_dict() for role, optimizer in self.optimizers.items()},
            "loss_scales": {role: scale.state_dict() for role, scale in self.loss_scales.items()},
            "counters": self.counters,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for role, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][role])
        for role, scale in self.loss_scales.items():
            scale.load_state_dict(state["loss_scales"][role])
        self.counters = {name: state["counters"].get(name, count) for name, count in self.counters.items()}

    def close(self, failed: bool) -> None:  # noqa: B027
        """Release what the strategy holds outside this process."""

    def _holds_optimizers(self) -> bool:
        return True

    def _build_optimizer(self, role: Role) -> GuardedOptimizer:
        return GuardedOptimizer(self.nets[role], self.plan.optimizers[role])

    def _schedule(self, step: float) -> None:
        self.options = {role: self.plan.options(role, step) for role in ROLES}
        for role, optimizer in self.optimizers.items():
            optimizer.set_options(self.options[role])

    def _backward(self, role: Role, closure: Closure, totals: dict[str, Tensor]) -> None:
        """Add one micro-batch's gradient to `.grad`, and its statistics to `totals`."""
        loss, statistics = closure()
        with torch.profiler.record_function("backward"):
            self.loss_scales[role].scale(loss).backward()
        for name, value in statistics.items():
            totals[name] = totals[name] + value if name in totals else value

    def _local_gradients(self, role: Role, closures: Sequence[Closure], totals: dict[str, Tensor]) -> dict[str, Tensor]:
        """This worker's own accumulated gradient, to be sent to a server."""
        for closure in closures:
            self._backward(role, closure, totals)
        gradients = take_gradients(self.nets[role])
        self.loss_scales[role].unscale_(list(gradients.values()))
        return gradients


def norm_key(role: Role) -> str:
    return f"grad_norm/{role[0]}"
