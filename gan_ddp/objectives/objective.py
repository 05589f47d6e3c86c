"""The task, loss, regularisers and augmentation of a run, and their state."""

from collections.abc import Iterable
from typing import cast

import torch.distributed as dist
from torch import Tensor, nn

from gan_ddp.config.schema import ROLES, AugmentConfig, LossConfig, Resolution
from gan_ddp.contracts import Advancing, AdversarialLoss, advances, input_gradients_of, role_of
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.objectives.augment.augmentation import AUGMENTATIONS
from gan_ddp.objectives.losses import LOSSES
from gan_ddp.objectives.regularizers import REGULARIZERS
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task


class Objective(nn.Module):
    def __init__(
        self,
        loss: LossConfig,
        augment: AugmentConfig,
        resolution: Resolution,
        batch_size: int,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        context = {"resolution": resolution, "batch_size": batch_size}
        self.task = Generate() if task is None else task
        self.factors = loss.terms
        self.loss = LOSSES.build(loss.name, loss.arguments, "loss", **context)
        if not isinstance(self.loss, AdversarialLoss):
            raise UserError(f"The loss '{loss.name}' needs discriminator(real, fake) and generator(real, fake).")
        self.augment = AUGMENTATIONS.build(augment.name, augment.arguments, "augment", **context)
        self.regularizers = nn.ModuleDict()
        self._intervals = {key: entry.every for key, entry in loss.regularizers.items()}
        for key, entry in loss.regularizers.items():
            built = REGULARIZERS.build(entry.name, entry.arguments, f"loss.regularizers.{key}", **context)
            if not isinstance(built, nn.Module) or role_of(built) not in ROLES:
                raise UserError(f"'{entry.name}' must be an nn.Module whose role is 'generator' or 'discriminator'.")
            if role_of(built) == "generator" and input_gradients_of(built):
                raise UserError(f"'{entry.name}' trains the generator, so it cannot ask for D's `input_gradients`.")
            if "." in key or hasattr(self.regularizers, key):
                raise UserError(f"'{key}' cannot be a key of loss.regularizers. Use another, with name: {entry.name}")
            self.regularizers[key] = built

    def regularizers_by_interval(self, role: str) -> dict[int, dict[str, nn.Module]]:
        grouped: dict[int, dict[str, nn.Module]] = {}
        for key, regularizer in self.regularizers.items():
            if role_of(regularizer) == role:
                grouped.setdefault(self._intervals[key], {})[key] = regularizer
        return grouped

    def weights(self, role: str) -> dict[str, Tensor]:
        """The parts' own weights that train with a net."""
        regularizers = {f"regularizers.{key}": part for key, part in self.regularizers.items()}
        parts = {"task": self.task, "loss": self.loss, **regularizers}
        prefixes = tuple(f"{name}." for name, part in parts.items() if role_of(part) == role)
        return {name: each for name, each in self.state().items() if name.startswith(prefixes) and each.requires_grad}

    def state(self) -> dict[str, Tensor]:
        """Weights and buffers, less those of backbones: modules whose weights are all frozen, or in eval mode."""
        backbones = tuple(f"{name}." for name, part in self.named_modules() if _is_backbone(part))
        state = self.state_dict(keep_vars=True)
        return {
            name: each for name, each in state.items() if isinstance(each, Tensor) and not name.startswith(backbones)
        }

    def advance_all(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        return advance([self], step, burn_in, group)


def advance(
    parts: Iterable[nn.Module], step: int, burn_in: float = 1.0, group: Group | None = None
) -> dict[str, Tensor]:
    """Call after each step, on all ranks, to move ADA's probability and running means. Returns scalars to log."""
    if group is None:
        world = dist.group.WORLD if dist.is_initialized() else None
        group = Group(world.rank(), world.size(), tensors=world, control=world) if world else Group()
    reports: dict[str, Tensor] = {}
    for module in nn.ModuleList(parts).modules():
        if advances(module):
            reports |= cast(Advancing, module).advance(group, step, burn_in)
    return reports


def _is_backbone(module: nn.Module) -> bool:
    """A part that merely holds a backbone may have state of its own beside it, so layers are judged one by one."""
    own = list(module.parameters(recurse=False))
    if not module.training:
        return next(module.parameters(), None) is not None
    return bool(own) and not any(weight.requires_grad for weight in own) and next(module.children(), None) is None
