"""The zoo by name."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from gan_ddp.config.registry import SPANDREL, Registry, is_import_path
from gan_ddp.config.schema import ROLES, NetConfig, Resolution, simplest
from gan_ddp.errors import UserError
from gan_ddp.models.audio import hifigan, vocos
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation import biggan, dcgan, few_photos, infogan, r3gan, sngan, stylegan2, stylegan3, wgan_gp
from gan_ddp.models.translation import autoencoder, compact, cyclegan, esrgan, pix2pix, spandrel_nets

MODELS: Registry[Blueprint | tuple[nn.Module, nn.Module] | nn.Module] = Registry(
    "model",
    {
        "dcgan": dcgan.build,
        "infogan": infogan.build,
        "wgan_gp": wgan_gp.build,
        "sngan": sngan.build,
        "biggan": biggan.build,
        "stylegan2": stylegan2.build,
        "stylegan3_t": stylegan3.build_t,
        "stylegan3_r": stylegan3.build_r,
        "r3gan": r3gan.build,
        "few_photos": few_photos.build,
        "pix2pix": pix2pix.build,
        "cyclegan": cyclegan.build,
        "esrgan": esrgan.build,
        "compact": compact.build,
        "autoencoder_kl": autoencoder.build_kl,
        "vqgan": autoencoder.build_vq,
        "hifigan": hifigan.build,
        "vocos": vocos.build,
    },
    {SPANDREL: spandrel_nets.find},
)
# The others are for `generate`.
_TASKS = {
    "pix2pix": "translate",
    "cyclegan": "cycle",
    "esrgan": "upscale",
    "compact": "upscale",
    "autoencoder_kl": "autoencode",
    "vqgan": "autoencode",
    "hifigan": "vocode",
    "vocos": "vocode",
}
IMPLIED = ("input_channels", "scale", "mel")


def list_models(task: str | None = "generate") -> list[str]:
    """The names that `get_model` knows for a task, or with None for all."""
    return [name for name in MODELS.names() if task in (None, task_of(name))]


def task_of(name: str) -> str:
    return "upscale" if name.startswith(SPANDREL) else _TASKS.get(name, "generate")


def check_model(config: NetConfig, key: str, from_noise: bool, is_generator: bool) -> None:
    """Refuse, before the data is read, what `build_nets` would refuse. A discriminator may serve another task."""
    implied = [] if from_noise else [name for name in IMPLIED if name not in config.args]
    args = {name: value for name, value in config.args.items() if value is not None or name not in IMPLIED}
    MODELS.check(config.name, args, f"{key}.args", ("resolution", "channels", "num_classes", *implied))
    if is_generator and not is_import_path(config.name) and from_noise != (task_of(config.name) == "generate"):
        raise UserError(
            f"The model {config.name} is for task.name={task_of(config.name)}. Set that, or another {key}.name."
        )


def with_implied_arguments(config: NetConfig, key: str, implied: dict[str, Any]) -> dict[str, Any]:
    """`config.args`, and what the task and the data decide, as far as the model has parameters for it."""
    parameters = inspect.signature(MODELS.find(config.name)).parameters
    wanted = {name: value for name, value in implied.items() if name in parameters}
    for name, value in wanted.items():
        if config.args.get(name, value) not in (value, None):
            raise UserError(
                f"'{key}.args.{name}' is {config.args[name]}, but the task and data make it {value}. Set it to null."
            )
    return config.args | wanted


def get_model(
    name: str, resolution: Resolution = 32, channels: int = 3, num_classes: int = 0, **args: Any
) -> tuple[nn.Module, nn.Module]:
    """Build `(G, D)` from a zoo name or an import path. `num_classes=0` means no labels."""
    nets = build_nets(NetConfig(name=name, args=args), ROLES, resolution, channels, num_classes)
    return nets["generator"], nets["discriminator"]


def build_nets(
    config: NetConfig, roles: Sequence[str], resolution: Resolution, channels: int, num_classes: int, key: str = "model"
) -> dict[str, nn.Module]:
    """Those of a model's two nets that `roles` names. A user's function gives both, or the only one that is wanted."""
    shape = {"resolution": simplest(resolution), "channels": channels, "num_classes": num_classes}
    made = MODELS.build(config.name, config.args, f"{key}.args", **shape)
    if isinstance(made, Blueprint):
        nets = {role: getattr(made, role)() for role in roles}
        for net in nets.values():
            made.initialise(net)
        return nets
    if isinstance(made, nn.Module) and len(roles) == 1:
        return {roles[0]: made}
    if not (isinstance(made, tuple | list) and len(made) == 2 and all(isinstance(net, nn.Module) for net in made)):
        alone = " model.generator.name and model.discriminator.name take one net." * isinstance(made, nn.Module)
        raise UserError(
            f"'{config.name}' must return two nn.Modules, (G, D), and returned {type(made).__name__}.{alone}"
        )
    return {role: made[ROLES.index(role)] for role in roles}
