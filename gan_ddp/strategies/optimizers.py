"""Optimizers by name, with their arguments checked before any net exists."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import optim

from gan_ddp.config.registry import Registry, check_arguments
from gan_ddp.config.schema import OptimizerConfig
from gan_ddp.errors import UserError

OptimizerFactory = Callable[..., optim.Optimizer]  # Takes the parameters.
DEFAULT_BETAS = (0.5, 0.999)  # DCGAN's. With torch's first moment of 0.9, GANs oscillate.

OPTIMIZERS: Registry[optim.Optimizer] = Registry(
    "optimizer", {"adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop, "sgd": optim.SGD}
)


def optimizer_factory(config: OptimizerConfig, key: str, device: torch.device) -> OptimizerFactory:
    kind = OPTIMIZERS.find(config.name)
    accepted = inspect.signature(kind).parameters
    arguments: dict[str, Any] = {"betas": DEFAULT_BETAS} if config.name in ("adam", "adamw") else {}
    if "fused" in accepted and "foreach" not in config.arguments and device.type in ("cpu", "cuda"):
        arguments["fused"] = True
    arguments |= check_arguments(kind, config.arguments, key, supplied=("params", "lr"))
    if config.final_beta2 is not None and config.name not in ("adam", "adamw"):
        raise UserError(f"'{key}.final_beta2' is for adam and adamw, not {config.name}. Remove it.")
    factory = partial(kind, lr=config.lr, **arguments)
    try:
        factory([torch.zeros(1, device=device, requires_grad=True)])
    except (ValueError, RuntimeError) as error:
        raise UserError(f"'{key}' is not a valid {config.name} optimizer: {error}") from None
    return factory
