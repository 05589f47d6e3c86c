"""The loss, regularisers and augmentation of a run, and their state."""

from torch import Tensor, nn

from gan_ddp.config.schema import AugmentConfig, LossConfig
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.objectives.augmentation import AUGMENTATIONS
from gan_ddp.objectives.batch import Role
from gan_ddp.objectives.losses import LOSSES
from gan_ddp.objectives.regularizers import REGULARIZERS


class Objective(nn.Module):
    def __init__(self, loss: LossConfig, augment: AugmentConfig, resolution: int, batch_size: int) -> None:
        super().__init__()
        context = {"resolution": resolution, "batch_size": batch_size}
        self.loss = LOSSES.build(loss.name, loss.arguments, "loss", **context)
        if not all(callable(getattr(self.loss, role, None)) for role in ("discriminator", "generator")):
            raise UserError(f"The loss '{loss.name}' needs discriminator(real, fake) and generator(real, fake).")
        self.augment = AUGMENTATIONS.build(augment.name, augment.arguments, "augment", **context)
        self.regularizers = nn.ModuleDict()
        self._intervals = {key: entry.every for key, entry in loss.regularizers.items()}
        for key, entry in loss.regularizers.items():
            built = REGULARIZERS.build(entry.name, entry.arguments, f"loss.regularizers.{key}", **context)
            if not isinstance(built, nn.Module) or _role(built) not in ("generator", "discriminator"):
                raise UserError(f"'{entry.name}' must be an nn.Module whose role is 'generator' or 'discriminator'.")
            if _role(built) == "generator" and hasattr(built, "slopes"):
                raise UserError(f"'{entry.name}' trains the generator, so it cannot ask for D's `slopes`.")
            if "." in key or hasattr(self.regularizers, key):
                raise UserError(f"'{key}' cannot be a key of loss.regularizers. Use another, with name: {entry.name}")
            self.regularizers[key] = built

    def regularizers_by_interval(self, role: Role) -> dict[int, dict[str, nn.Module]]:
        grouped: dict[int, dict[str, nn.Module]] = {}
        for key, regularizer in self.regularizers.items():
            if _role(regularizer) == role:
                grouped.setdefault(self._intervals[key], {})[key] = regularizer
        return grouped

    def advance_all(self, group: Group, step: int, burn_in: float) -> dict[str, Tensor]:
        """After a step, let every part with an `advance` method agree its state over the ranks."""
        reports: dict[str, Tensor] = {}
        for part in self.modules():
            if callable(advance := getattr(part, "advance", None)):
                reports |= advance(group, step, burn_in)
        return reports


def _role(regularizer: nn.Module) -> str:
    return getattr(regularizer, "role", "discriminator")
