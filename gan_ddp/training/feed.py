"""A rank's part of each global batch, and its draws."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import record_function

from gan_ddp.config.schema import TrainConfig
from gan_ddp.data import Batches, Samples
from gan_ddp.distributed.draws import Draws
from gan_ddp.errors import LocalError, TrainingError, UserError


@dataclass(frozen=True)
class Shard:
    """The rows of the global batch that one rank works on."""

    batch_size: int
    rows: slice
    micro_rows: list[slice]
    micro_size: int  # Of the largest micro-batch. A server, which has none, knows its workers'.

    @classmethod
    def of_worker(cls, config: TrainConfig, worker: int | None, workers: int) -> "Shard":
        size, left_over = divmod(config.batch_size, workers)
        if left_over:
            fitting = " or ".join(str(each * workers) for each in (size, size + 1) if each)
            raise UserError(
                f"train.batch_size={config.batch_size} cannot be split evenly over {workers} training ranks. "
                f"Use {fitting}."
            )
        pieces = math.ceil(size / (config.micro_batch_size or size))
        if worker is None:
            return cls(config.batch_size, slice(0, 0), [], math.ceil(size / pieces))
        bounds = [worker * size + size * piece // pieces for piece in range(pieces + 1)]
        micro_rows = [slice(*pair) for pair in pairwise(bounds)]
        return cls(config.batch_size, slice(bounds[0], bounds[-1]), micro_rows, math.ceil(size / pieces))

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def trial_size(self) -> int:
        return min([2, *(rows.stop - rows.start for rows in self.micro_rows)])

    def cut(self, samples: Samples, rows: slice) -> Samples:
        """One micro-batch of this shard's samples."""
        mine = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        return {name: values[mine] for name, values in samples.items()}


@dataclass
class Feed:
    """As a callback, it fetches the next step's batches early: ranks can agree to stop between steps, not in one."""

    batches: Batches
    shard: Shard
    batches_a_step: int
    seed: int
    conditional: bool
    waited: float = 0.0  # Seconds, in this launch.
    _position: int = 0
    _step: int = 0
    _fetched: dict[int, Samples] = field(default_factory=dict)  # By position.

    def seek(self, step: int) -> None:
        """Move to the start of a step. An asynchronous worker passes over the steps that others take."""
        self._position += (step - 1 - self._step) * self.shard.batch_size * self.batches_a_step
        self._step = step

    def next(self) -> Samples:
        at = self._position
        self.latest = self._fetched.pop(at) if at in self._fetched else self._fetch(at, LocalError)
        self._position += self.shard.batch_size
        return self.latest

    def on_start(self, loop: Any) -> None:
        loop.group.together(lambda: self.on_step(loop))

    def on_step(self, loop: Any) -> None:
        with record_function("data"):
            for turn in range(0 if loop.at_last_step else self.batches_a_step):
                if (position := self._position + turn * self.shard.batch_size) not in self._fetched:
                    self._fetched[position] = self._fetch(position, TrainingError)

    def _fetch(self, position: int, failure: type[TrainingError]) -> Samples:
        began, device = time.monotonic(), self.batches.device
        busy = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        try:
            samples = self.batches.at(position)
        except UserError as error:
            raise failure(str(error)) from error
        if busy is None or busy.query():  # A wait costs nothing while the GPU still has work.
            self.waited += time.monotonic() - began
        return samples

    def draws(self, step: int, phase: str, rows: slice, kind: Callable[..., Draws] = Draws) -> Draws:
        return kind((self.seed, step, phase), self.shard.batch_size, rows, self.batches.device, self.batches.dtype)

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position, "step": self._step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position, self._step = state["position"], state["step"]
