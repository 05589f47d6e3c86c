"""The updates that make a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import nn

from gan_ddp.config.schema import ROLES, TrainConfig
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.operations import (
    DiscriminatorOperation,
    FurtherNetOperation,
    GeneratorOperation,
    Operation,
    PretrainingOperation,
)
from gan_ddp.tasks.task import Task

Stage = Literal["g_alone", "d_alone", "adversarial"]  # In the order in which a run goes through them.


@dataclass(frozen=True)
class Phase:
    """One update of one net."""

    name: str
    net: str
    operation: Operation
    every: int = 1  # Runs on every such step, with its loss multiplied to make up for the others.
    new_reals: bool = False  # Otherwise it works on those of the phase before.
    shares_fakes: bool = False  # With the next phase, which has the `same_batch`.
    same_batch: bool = False  # G is given what it was given in the phase before.
    stages: tuple[Stage, ...] = ("adversarial",)


def stage_at(step: float, config: TrainConfig) -> Stage:
    if step <= config.pretrain_steps:
        return "g_alone"
    return "d_alone" if step <= config.pretrain_steps + config.d_warmup_steps else "adversarial"


def is_trained(net: str, task: Task) -> bool:
    """Otherwise it is frozen."""
    return callable(getattr(task, f"{net}_terms", None))


def plan_phases(nets: Mapping[str, nn.Module], objective: Objective, config: TrainConfig) -> list[Phase]:
    """D's updates and G's, in either order, then those of further nets, and then those of the lazy regularisers."""
    G, D, task = nets["generator"], nets["discriminator"], objective.task
    further = {name: net for name, net in nets.items() if name not in ROLES}
    common: dict[str, Any] = {"augment": objective.augment, "task": task, "nets": further, "factors": objective.factors}
    d_penalties, g_penalties = (objective.regularizers_by_interval(role) for role in ("discriminator", "generator"))

    d_main = DiscriminatorOperation(G, D, objective.loss, d_penalties.pop(1, {}), **common)
    g_main = GeneratorOperation(G, D, objective.loss, g_penalties.pop(1, {}), **common)
    d_phases = [Phase(f"d{turn + 1}", "discriminator", d_main, new_reals=True) for turn in range(config.d_steps)]
    g_phases = [Phase("g", "generator", g_main, new_reals=True)]
    # Where one net's updates end and the other's begin, two phases may share their reals, and their fakes too.
    (*before, last), (first, *after) = (g_phases, d_phases) if config.g_first else (d_phases, g_phases)
    last = replace(last, shares_fakes=config.reuse_fakes)
    first = replace(first, new_reals=config.takes_extra_reals, same_batch=config.reuse_fakes)
    phases = [*before, last, first, *after]

    if config.pretrain_steps:
        alone = PretrainingOperation(G, D, **common)
        phases += [Phase("g_alone", "generator", alone, new_reals=True, stages=("g_alone",))]
    if config.d_warmup_steps:
        phases += [replace(each, name=f"{each.name}_alone", stages=("d_alone",)) for each in d_phases]
    for name in filter(partial(is_trained, task=task), further):
        operation = FurtherNetOperation(name, G, D, **common)
        phases += [Phase(f"{name}_terms", name, operation, stages=("g_alone", "adversarial"))]
    for k, lazy in d_penalties.items():
        d_lazy = DiscriminatorOperation(G, D, None, lazy, **common)
        phases += [Phase(f"d_every_{k}", "discriminator", d_lazy, k, stages=("d_alone", "adversarial"))]
    for k, lazy in g_penalties.items():
        phases += [Phase(f"g_every_{k}", "generator", GeneratorOperation(G, D, None, lazy, **common), k)]
    return phases
