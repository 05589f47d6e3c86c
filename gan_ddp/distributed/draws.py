"""Randomness as a function of position: the same numbers on any number of ranks, and after any restart."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Self

import torch
from torch import Tensor


def derive_seed(*position: int | str) -> int:
    """A 63-bit seed that depends on nothing but `position`."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest()) >> 1


def reseed(seed: int, device: torch.device | None) -> None:
    """Seed the global generators of the CPU and of `device`. `torch.manual_seed` is too slow to call at each step."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def private_randomness(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device` inside the block, and restore them afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        reseed(seed, device)
        yield


class Draws:
    """Random numbers for some rows of a global batch.

    Each call draws for the whole batch and keeps its own rows, so a sample gets the same numbers wherever it lands.
    Results have one row a sample, followed by `shape`.
    """

    def __init__(
        self,
        position: tuple[int | str, ...],
        batch_size: int,
        rows: slice = slice(None),
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._batch_size, self._rows, self._device, self._dtype = batch_size, rows, torch.device(device), dtype
        self._start(position)

    @classmethod
    def from_global_generator(cls, batch_size: int, device: torch.device, dtype: torch.dtype) -> "Draws":
        """Fresh numbers, for callers who have no position."""
        return cls((int(torch.randint(2**62, ())),), batch_size, device=device, dtype=dtype)

    def fork(self, name: str) -> Self:
        """An independent stream. Forks of one name repeat each other."""
        forked = copy(self)
        forked._start((*self.position, name))
        return forked

    def normal(self, *shape: int) -> Tensor:
        return self._draw(partial(torch.randn, (self._batch_size, *shape))).to(self._device, self._dtype)

    def uniform(self, *shape: int) -> Tensor:
        return self._draw(partial(torch.rand, (self._batch_size, *shape))).to(self._device, self._dtype)

    def integers(self, high: int, *shape: int) -> Tensor:
        return self._draw(partial(torch.randint, high, (self._batch_size, *shape))).to(self._device)

    def rows(self) -> Tensor:
        """Each sample's place in the global batch. It comes as a draw does, so that a trace does not freeze it."""
        return self._draw(partial(_count, self._batch_size)).to(self._device)

    def _start(self, position: tuple[int | str, ...]) -> None:
        self.position = position
        self._generator = torch.Generator(self._device if self._device.type == "cuda" else "cpu")
        self._generator.manual_seed(derive_seed(*position))

    def _draw(self, sampler: partial[Tensor]) -> Tensor:
        return sampler(generator=self._generator, device=self._generator.device)[self._rows]


def _count(end: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.arange(end, device=device)
