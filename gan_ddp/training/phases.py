"""The updates of one step, as data."""

from dataclasses import dataclass

from torch import nn

from gan_ddp.objectives.batch import Role
from gan_ddp.objectives.objective import Objective
from gan_ddp.objectives.operations import DiscriminatorOperation, GeneratorOperation


@dataclass(frozen=True)
class Phase:
    name: str
    role: Role
    operation: nn.Module
    every: int = 1  # Runs on every such step, with its loss multiplied to make up for the others.
    new_reals: bool = False  # Otherwise it works on those of the phase before.
    new_latents: bool = True
    keeps_fakes: bool = False  # The next phase would make the same fakes again.


def plan_phases(
    generator: nn.Module, discriminator: nn.Module, objective: Objective, d_steps: int, reuse_fakes: bool
) -> list[Phase]:
    """D's updates, then G's, then the lazy regularisers."""
    d_penalties = objective.regularizers_by_interval("discriminator")
    g_penalties = objective.regularizers_by_interval("generator")
    nets, loss, augment = (generator, discriminator), objective.loss, objective.augment
    d_operation = DiscriminatorOperation(*nets, loss, d_penalties.pop(1, {}), augment)
    g_operation = GeneratorOperation(*nets, loss, g_penalties.pop(1, {}), augment)
    return [
        *(
            Phase(f"d{turn}", "discriminator", d_operation, new_reals=True, keeps_fakes=reuse_fakes and turn == d_steps)
            for turn in range(1, d_steps + 1)
        ),
        Phase("g", "generator", g_operation, new_latents=not reuse_fakes),
        *(
            Phase(f"d_every_{every}", "discriminator", DiscriminatorOperation(*nets, None, penalties, augment), every)
            for every, penalties in d_penalties.items()
        ),
        *(
            Phase(f"g_every_{every}", "generator", GeneratorOperation(*nets, None, penalties, augment), every)
            for every, penalties in g_penalties.items()
        ),
    ]
