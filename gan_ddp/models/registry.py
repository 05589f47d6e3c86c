"""The zoo by name."""

from typing import Any

from torch import nn

from gan_ddp.config.registry import Registry, is_import_path
from gan_ddp.errors import UserError
from gan_ddp.models import biggan, dcgan, r3gan, sngan, stylegan2, wgan_gp

MODELS: Registry[tuple[nn.Module, nn.Module]] = Registry(
    "model",
    {
        "dcgan": dcgan.build,
        "wgan_gp": wgan_gp.build,
        "sngan": sngan.build,
        "biggan": biggan.build,
        "stylegan2": stylegan2.build,
        "stylegan2_ada": stylegan2.build,  # The recipe's name, for the same nets.
        "r3gan": r3gan.build,
    },
)


def list_models() -> list[str]:
    """The names that `get_model` knows."""
    return MODELS.names()


def get_model(
    name: str, resolution: int = 32, channels: int = 3, num_classes: int = 0, **args: Any
) -> tuple[nn.Module, nn.Module]:
    """Build `(G, D)` from a zoo name or an import path. `num_classes=0` means no labels."""
    if not is_import_path(name) and (resolution < 16 or resolution & (resolution - 1)):
        raise UserError(f"The zoo needs a resolution that is a power of two from 16 up, not {resolution}.")
    nets = MODELS.build(name, args, "model.args", resolution=resolution, channels=channels, num_classes=num_classes)
    if not (isinstance(nets, tuple | list) and len(nets) == 2 and all(isinstance(net, nn.Module) for net in nets)):
        raise UserError(f"'{name}' must return two nn.Modules, (G, D), and returned {type(nets).__name__}.")
    return nets[0], nets[1]
