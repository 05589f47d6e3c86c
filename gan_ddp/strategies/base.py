"""What the loop asks of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gan_ddp.backend.torch_internals import divide_each_
from gan_ddp.config.schema import ROLES
from gan_ddp.distributed.group import Group
from gan_ddp.strategies.block_map import BlockMap
from gan_ddp.strategies.loss_scale import LossScale
from gan_ddp.strategies.optimizers import OptimizerFactory
from gan_ddp.strategies.stepping import GuardedOptimizer
from gan_ddp.strategies.tensors import trained_parameters
from gan_ddp.tasks.batch import Result

# Computes one micro-batch's loss, weighted so that a rank's losses add up to its mean loss.
Closure = Callable[[], Result]


class Gradients(NamedTuple):
    """One rank's gradients for an update: summed over its micro-batches, and still under the loss scale."""

    by_name: dict[str, Tensor]  # Zero for those that the loss does not depend on.
    statistics: dict[str, Tensor]
    flat: Tensor | None = None  # The vector that they are views of, in a replayed update.


class Outcome(NamedTuple):
    statistics: dict[str, Tensor]
    applied: Tensor  # False if the gradient was not finite. The same on all ranks of the group.


@dataclass(frozen=True)
class StrategySetup:
    optimizers: dict[str, OptimizerFactory]
    scale_loss: bool = False
    clip_norms: dict[str, float | None] = field(default_factory=dict)
    objective_weights: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # They train with that net.
    objective_buffers: dict[str, Tensor] = field(default_factory=dict)
    frozen_state: dict[str, Tensor] = field(default_factory=dict)  # Of the nets that do not train.
    stop_requested: Callable[[], bool] = bool
    identity: str = ""  # Equal in processes that may train together.


class Strategy(ABC):
    """Owns the whole update: backward, synchronisation and the optimizer's step."""

    statistic_names: ClassVar[set[str]] = set()  # Its own, which a plateau schedule may follow.
    shards_weights: ClassVar[bool] = False  # If so, a net comes to `shard` in the host's memory.

    def __init__(self, world: Group) -> None:
        self.group = world  # The ranks that log, evaluate, checkpoint and stop together.
        self.workers: Group | None = world  # The ranks that split a batch; None on a server.
        self.worker_count = world.size
        self.keeps_records = True  # Whether `group` owns the run folder.
        self.counters: dict[str, int] = {}  # Logged as they stand.
        self.nets: dict[str, nn.Module] = {}
        self.optimizers: dict[str, GuardedOptimizer] = {}

    def check(self, run_name: str, micro_batches: int) -> None:  # noqa: B027
        """Refuse a run that this strategy cannot train."""

    def shard(self, role: str, net: nn.Module, block_map: BlockMap) -> None:
        """Leave this rank only its share of a net's weights, on the device."""
        raise NotImplementedError

    def wrap(self, net: nn.Module) -> nn.Module:
        """The net as the operations should call it. All ranks leave with the leader's weights."""
        self.group.broadcast_([*net.parameters(), *net.buffers()])
        return net

    def build_optimizers(self, nets: dict[str, nn.Module], setup: StrategySetup) -> None:
        """`nets` are the trained ones, as `wrap` gave them."""
        self.nets, self.setup = nets, setup
        self.beside_nets = {
            role: {f"objective.{name}": each for name, each in setup.objective_weights.get(role, {}).items()}
            for role in self.nets
        }
        self.weights = {role: trained_parameters(self.nets[role]) | self.beside_nets[role] for role in self.nets}
        self.loss_scales = {role: LossScale(setup.scale_loss, self.group.device) for role in self.nets}
        self.optimizers = {role: self._build_optimizer(role) for role in self.nets if self._holds_optimizers()}

    def set_options(self, options: dict[str, dict[str, Any]]) -> None:
        """The optimizers' scheduled options for the coming step."""
        self.options = options
        for role, optimizer in self.optimizers.items():
            optimizer.set_options(options[role])

    def progress(self, done: int) -> float:
        """How many of the schedule's steps `done` steps are worth."""
        return done

    def begin_step(self, step: int, last: bool) -> int | None:
        """The number under which this process runs its next step, or None if there is to be none."""
        return step

    def update(self, phase: str, role: str, closures: Sequence[Closure]) -> Outcome:
        """Update one net from the closures of all workers."""
        statistics: dict[str, Tensor] = {}
        self._clear_gradients(role)
        for closure in closures:
            loss, own = closure()
            self.loss_scales[role].scale(loss).backward()
            add_statistics(statistics, own)
        gradients = {name: gradient_or_zeros(weight) for name, weight in self.weights[role].items()}
        self._clear_gradients(role)
        return self.apply(phase, role, Gradients(gradients, statistics))

    @abstractmethod
    def apply(self, phase: str, role: str, gradients: Gradients) -> Outcome:
        """Update one net from gradients that each worker has already computed."""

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

    def _build_optimizer(self, role: str) -> GuardedOptimizer:
        return GuardedOptimizer(self.weights[role], self.setup.optimizers[role])

    def _clip_(self, role: str, gradients: Iterable[Tensor], norm: Tensor) -> None:
        """`norm` is that of the net's whole averaged gradient."""
        if limit := self.setup.clip_norms.get(role):
            divide_each_(list(gradients), (norm / limit).clamp(min=1))

    def _clear_gradients(self, role: str) -> None:
        for weight in self.weights[role].values():
            weight.grad = None


def add_statistics(totals: dict[str, Tensor], statistics: dict[str, Tensor]) -> None:
    for name, value in statistics.items():
        totals[name] = totals[name] + value if name in totals else value


def gradient_or_zeros(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def norm_key(role: str) -> str:
    return f"grad_norm/{short_name(role)}"


def short_name(net: str) -> str:
    """As it stands in the logs."""
    return net[0] if net in ROLES else net
