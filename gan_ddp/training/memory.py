"""Refusing a run that cannot fit in memory, and naming the mend when one runs out.

Linux kills a process that outgrows the host's memory without a word, so that is foreseen, from lower bounds.
"""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config, ModelConfig, Resolution, spelled
from gan_ddp.distributed.group import Group
from gan_ddp.errors import LocalError, TrainingError, UserError, first_line, is_out_of_memory
from gan_ddp.models.registry import get_model, with_implied_arguments
from gan_ddp.objectives.task import Task
from gan_ddp.training.feed import Shard

_BYTES_A_NUMBER = 4


@dataclass(frozen=True)
class Budget:
    """What one rank may take of the host's memory."""

    config: Config
    shard: Shard
    world: Group

    def check_weights(self, task: Task) -> None:
        """Before the data is read. A zoo model also refuses here a size that it cannot make."""
        model, data = self.config.model, self.config.data
        if is_import_path(model.name):  # A user's code may not run on the meta device.
            return
        implied = {"scale": task.scale} if hasattr(task, "scale") else {}
        count = _count_weights(model, data.resolution, data.channels or 1, implied)
        # A gradient and two moments join each weight, where they are neither on a GPU nor divided among the ranks.
        copies = 4 if self._on_cpu and self.config.strategy.name == "ddp" else 1
        self._require(
            count * copies * _BYTES_A_NUMBER,
            f"With these model.args, {model.name} has {count:.3g} weights, and",
            "Lower model.args.width",
        )

    def check_batch(self, item_shape: tuple[int, ...]) -> None:
        self._require(
            self.shard.size * math.prod(item_shape) * (_BYTES_A_NUMBER if self._on_cpu else 1),
            f"Reading {self.shard.size:,} samples of {'x'.join(map(str, item_shape))} at once",
            "Lower train.batch_size or data.resolution: train.micro_batch_size divides only the passes",
        )

    def watching_activations(self, samples: int) -> AbstractContextManager[Any]:
        """Around a pass on a few `samples`. It stops as soon as a micro-batch would have kept too much for backward."""
        size = max((rows.stop - rows.start for rows in self.shard.micro_rows), default=0)
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] == (samples,) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                kept[storage.data_ptr()] = min(storage.nbytes(), tensor.nbytes)
                self._require(sum(kept.values()) * size // samples, f"A pass on {size:,} samples", _mend(self.config))
            return tensor.detach()

        if not self._on_cpu or self.config.train.compile or self.config.train.recompute:  # They keep less.
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)

    @property
    def _on_cpu(self) -> bool:
        return self.world.device.type == "cpu"

    @cached_property
    def _limit(self) -> int:
        machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):  # A container's.
            machine = min(machine, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        share, (ulimit, _) = machine // self.world.local_size, resource.getrlimit(resource.RLIMIT_AS)
        return share if ulimit == resource.RLIM_INFINITY else min(share, ulimit)

    def _require(self, needed: float, subject: str, mend: str) -> None:
        if needed > self._limit:
            raise UserError(f"{subject} needs more than the {decimal(self._limit)} of memory that a rank has. {mend}.")


@contextmanager
def explaining_exhaustion(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        raise LocalError(f"Out of memory. {_mend(config)}. The cause: {first_line(error)}.") from error


def _count_weights(config: ModelConfig, resolution: Resolution, channels: int, implied: dict[str, Any]) -> float:
    """How many a zoo model would have without classes. None is allocated."""
    args = with_implied_arguments(config, implied)
    try:
        with torch.device("meta"), _WithoutPowerIterations():
            nets = get_model(config.name, resolution, channels, **args)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        return math.inf
    return sum(weight.numel() for net in nets for weight in net.parameters() if weight.requires_grad)


class _WithoutPowerIterations(TorchFunctionMode):
    """Those that start a spectral norm take seconds on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.normalize:
            return args[0]
        return args[0][:, 0] if func is torch.mv else func(*args, **kwargs or {})


def _mend(config: Config) -> str:
    return (
        f"Lower train.micro_batch_size (now {config.train.micro_batch_size or 'unset'}), which splits "
        f"train.batch_size={config.train.batch_size} into smaller passes. If 1 is too many, try train.recompute=true "
        f"or strategy.name=fsdp, or lower data.resolution={spelled(config.data.resolution)} or model.args.width"
    )
