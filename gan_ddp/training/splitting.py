"""What in a run depends on how its batch is split over ranks and micro-batches."""

import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from gan_ddp.backend.torch_internals import BatchNorm
from gan_ddp.config.schema import ROLES, TrainConfig
from gan_ddp.contracts import SplitDependent
from gan_ddp.training.feed import Shard

_READERS = {"item", "tolist", "numpy", "nonzero", "equal", "__array__", "__bool__", "__float__", "__int__", "__index__"}


@dataclass
class Behaviour:
    """What a net was seen to do in a forward pass."""

    draws_noise: bool = False
    reads_values: bool = False
    draws_in_python: bool = False
    batch_norms: int = 0  # Calls that took statistics over the batch,
    batch_norm_layers: int = 0  # and how many of them a layer of that class made.

    @property
    def picks_its_path(self) -> bool:
        """By chance or by its data, so that ranks may not meet at the same batch norm."""
        return self.draws_in_python or self.reads_values


class _Watch(TorchFunctionMode):
    def __init__(self, behaviour: Behaviour) -> None:
        super().__init__()
        self._behaviour, self.layers_running = behaviour, list[nn.Module]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READERS:  # A plain batch norm may read its count of batches.
            self._behaviour.reads_values |= all(args[0] is not each.num_batches_tracked for each in self.layers_running)
        if func is F.batch_norm and kwargs["training"]:
            self._behaviour.batch_norms += 1
            self._behaviour.batch_norm_layers += bool(self.layers_running)
        return func(*args, **kwargs or {})


@contextmanager
def watching_behaviour(net: nn.Module, device: torch.device) -> Iterator[Behaviour]:
    def generators() -> tuple[Any, Any]:
        noise = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
        return torch.cat(noise).tolist(), (random.getstate(), pickle.dumps(np.random.get_state()))

    before, watch = generators(), _Watch(behaviour := Behaviour())
    with ExitStack() as hooks, watch:
        for layer in batch_norms_in(net):
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: watch.layers_running.append(own)))
            hooks.enter_context(layer.register_forward_hook(lambda own, *_: watch.layers_running.remove(own)))
        yield behaviour
    behaviour.draws_noise, behaviour.draws_in_python = (a != b for a, b in zip(before, generators(), strict=True))


def batch_norms_in(net: nn.Module) -> list[nn.Module]:
    return [layer for layer in net.modules() if isinstance(layer, BatchNorm)]


def spoken(net: str) -> str:
    return net[0].upper() if net in ROLES else f"the {net}"


def list_dependences(
    nets: Mapping[str, nn.Module],
    objective: nn.Module,
    behaviour: Mapping[str, Behaviour],
    takes_batch_means: bool,
    config: TrainConfig,
    shard: Shard,
) -> list[str]:
    """What makes this run differ, beyond rounding, from one that takes its whole batch in one pass."""
    sizes = {rows.stop - rows.start for rows in shard.micro_rows} or {shard.micro_size}
    if sizes == {shard.batch_size}:
        return []
    accumulates, found = (config.micro_batch_size or shard.batch_size) < shard.size, []
    for role, net in nets.items():
        own, name = behaviour[role], spoken(role)
        if own.draws_noise or own.draws_in_python:
            found.append(f"the noise that {name} draws by itself")
        has_batch_norm = own.batch_norms or (own.picks_its_path and batch_norms_in(net))
        if has_batch_norm and (reason := _why_not_whole(own, config.sync_batchnorm, accumulates)):
            found.append(f"{name}'s batch norm, {reason}")
        if accumulates and any(is_parametrized(layer) or hasattr(layer, "weight_u") for layer in net.modules()):
            found.append(f"{name}'s spectral norm, which iterates once a micro-batch")
    if any(layer.training for layer in batch_norms_in(objective)) and (
        reason := _why_not_whole(behaviour["objective"], config.sync_batchnorm, accumulates)
    ):
        found.append(f"the loss's batch norm, {reason}")
    if accumulates and takes_batch_means:
        found.append("the loss's mean over the batch, which does not span micro-batches")
    for part in nn.ModuleList([*nets.values(), objective]).modules():
        if hasattr(part, "split_dependence"):
            found.append(cast(SplitDependent, part).split_dependence(shard.batch_size, sizes) or "")
    return list(filter(None, found))


def _why_not_whole(behaviour: Behaviour, is_synchronised: bool, accumulates: bool) -> str | None:
    if accumulates:
        return "which does not span micro-batches"
    if not is_synchronised:
        return "as train.sync_batchnorm is false"
    if behaviour.picks_its_path:
        return "which stays on each rank, as the code around it may branch on a value or by chance"
    return "where it calls F.batch_norm itself" if behaviour.batch_norm_layers < behaviour.batch_norms else None
