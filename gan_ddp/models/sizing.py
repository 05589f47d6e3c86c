"""How large a model of the zoo would be, found without taking its memory."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gan_ddp.config.registry import SPANDREL
from gan_ddp.config.schema import NetConfig, Resolution
from gan_ddp.errors import UserError
from gan_ddp.models.registry import MODELS, build_nets

_MOST_TENSORS = 8_000  # The deepest recipe makes a tenth of that.
_LARGEST_ARGUMENT = 2**20  # A list may be made as long as one.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.randn, torch.rand)
_SETTING_VALUES = ("normal_", "uniform_", "kaiming_uniform_", "mul_", "normalize", "erfinv_", "add_", "clamp_")


def count_numbers(config: NetConfig, role: str, resolution: Resolution, channels: int, num_classes: int) -> float:
    """In one net's weights and buffers. Infinite for a net that is too large even to be outlined."""
    typed = MODELS.check(config.name, config.args, "model.args", ("resolution", "channels", "num_classes"))
    if any(isinstance(value, int) and value > _LARGEST_ARGUMENT for value in typed.values()):
        return math.inf
    try:
        with torch.device("meta"), _Outlining():
            net = build_nets(config, [role], resolution, channels, num_classes)[role]
    except (OverflowError, RuntimeError, TypeError) as error:
        if not isinstance(error, OverflowError) and "overflow" not in str(error).lower():
            raise
        return math.inf
    except UserError as error:
        if not (config.name.startswith(SPANDREL) and error.__cause__):
            raise
        return 0  # Some of spandrel's classes cannot be outlined. A mistake will be named when the net is built.
    return sum(tensor.numel() for tensor in [*net.parameters(), *net.buffers()])


class _Outlining(TorchFunctionMode):
    """Counts the tensors that are made, and skips what only sets their values, which takes seconds on `meta`."""

    _made = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self._made += func in _FACTORIES
        if self._made > _MOST_TENSORS:
            raise OverflowError
        if name in _SETTING_VALUES or (name in ("div", "mul") and not torch.is_tensor(args[1])):
            return args[0] if args else kwargs["tensor"]
        if func is torch.linspace:  # Rates of stochastic depth are read from one.
            return func(*args, **kwargs | {"device": "cpu"})
        if func is torch.mv:
            return args[0][:, 0]
        return (torch.empty if func in (torch.randn, torch.rand) else func)(*args, **kwargs)
