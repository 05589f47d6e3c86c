"""Draws for a replayed update: their calls are recorded once, and made again with each step's seeds."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gan_ddp.distributed.draws import Draws, derive_seed
from gan_ddp.training.replay.freezing import NotReplayable


class _Call(NamedTuple):
    sampler: partial[Tensor]
    generator: torch.Generator
    forks: tuple[int | str, ...]  # The way from the phase's stream to this one.


class Tape:
    """The draws of one phase."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    @property
    def generators(self) -> dict[torch.Generator, tuple[int | str, ...]]:
        return {call.generator: call.forks for call in self.calls}

    def seed(self, *position: int | str) -> None:
        for generator, forks in self.generators.items():
            generator.manual_seed(derive_seed(*position, *forks))

    def draw(self) -> list[Tensor]:
        """For the whole global batch."""
        return [call.sampler(generator=call.generator, device=call.generator.device) for call in self.calls]


class RecordingDraws(Draws):
    def __init__(self, tape: Tape, *args: Any) -> None:
        super().__init__(*args)
        self._tape, self._root = tape, len(self.position)

    def _draw(self, sampler: partial[Tensor]) -> Tensor:
        self._tape.calls.append(_Call(sampler, self._generator, self.position[self._root :]))
        return super()._draw(sampler)


class PlayedDraws(Draws):
    """Hands out tensors that were drawn beforehand, so that a trace takes them as inputs."""

    def __init__(self, tape: Tape, drawn: Iterator[Tensor], *args: Any) -> None:
        super().__init__(*args)
        self._calls, self._drawn = iter(tape.calls), drawn

    def _draw(self, sampler: partial[Tensor]) -> Tensor:
        call = next(self._calls, None)
        if call is None or (call.sampler.func, call.sampler.args) != (sampler.func, sampler.args):
            raise NotReplayable("it makes other draws from one call to the next")
        return next(self._drawn)
