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
from torch import Tensor

from gan_ddp.config.registry import is_import_path
from gan_ddp.config.schema import Config, spelled
from gan_ddp.distributed.group import Group
from gan_ddp.errors import LocalError, TrainingError, UserError, first_line, is_out_of_memory
from gan_ddp.models.registry import with_implied_arguments
from gan_ddp.models.sizing import count_numbers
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
        count = count_numbers(
            model.name, data.resolution, data.channels or 1, 0, with_implied_arguments(model, implied)
        )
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


def _mend(config: Config) -> str:
    return (
        f"Lower train.micro_batch_size (now {config.train.micro_batch_size or 'unset'}), which splits "
        f"train.batch_size={config.train.batch_size} into smaller passes. If 1 is too many, try train.recompute=true "
        f"or strategy.name=fsdp, or lower data.resolution={spelled(config.data.resolution)} or model.args.width"
    )
