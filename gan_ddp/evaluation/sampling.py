"""Samples for measuring: the same ones each time, and at no cost to anyone else's randomness."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import LONGEST_SIDE
from gan_ddp.data import TrainingSet
from gan_ddp.distributed.draws import Draws, derive_seed, private_randomness
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.task import Task

_DIGESTED_SAMPLES = 8


def spread_indices(population: int, count: int) -> Tensor:
    """A fixed random choice of at most `count` different indices, in rising order. Data is often sorted by class."""
    order = torch.randperm(population, generator=torch.Generator().manual_seed(derive_seed("evaluation", "real")))
    return order[:count].sort().values


def samples_at_once(item_shape: Sequence[int]) -> int:
    """For a pass without gradients. StyleGAN3 takes 3 GB for each image of 512x512."""
    return max(min(2**20 // math.prod(item_shape[1:]), 64), 1)


def labels_like(real_labels: Tensor, count: int) -> Tensor:
    """`count` labels in the proportions of the real ones."""
    return real_labels[torch.arange(count) * len(real_labels) // count]


class _Numbered(Draws):
    """A sample's numbers depend on its row alone, so a block costs no more than its own rows."""

    def _start(self, position: tuple[int | str, ...]) -> None:
        # Consecutive seeds, because the CPU generator keeps 32 bits and 50,000 hashed ones would sometimes collide.
        self.position, self._batch_size, first = position, 1, derive_seed(*position)
        self._sources = [torch.Generator().manual_seed(first + n) for n in range(self._rows.start, self._rows.stop)]

    def _draw(self, sampler: partial[Tensor]) -> Tensor:
        return torch.cat([sampler(generator=source, device="cpu") for source in self._sources])


@dataclass(frozen=True)
class Probe:
    """Fixed batches for looking at a generator. A task that starts from noise gets the `labels` that are passed."""

    task: Task
    data: TrainingSet
    device: torch.device

    def count(self, wanted: int) -> int:
        return wanted if self.task.from_noise else min(wanted, len(self.data))

    @torch.no_grad()
    def outputs(self, G: nn.Module, count: int, rows: slice, labels: Tensor | None) -> tuple[Tensor, Batch]:
        """Samples number `rows.start` to `rows.stop`, of `count`."""
        with private_randomness(derive_seed("evaluation", "noise", rows.start), self.device):
            batch = self._batch(G, count, rows, labels, _Numbered, ("evaluation", "latents"))
            return self.task.infer(G, batch), batch

    def whole(self, G: nn.Module, index: int, conditional: bool, longest: int = LONGEST_SIDE) -> Batch:
        dtype = next((weight.dtype for weight in G.parameters()), torch.float32)
        samples = self.data.to_net(self.data.whole(index, longest), self.device, dtype)
        draws = Draws(("evaluation", "whole"), 1, device=self.device, dtype=dtype)
        return self.task.prepare(G, Batch.of(samples, conditional, draws=draws))

    def batches(
        self, G: nn.Module, count: int, size: int, labels: Tensor | None, position: tuple[int | str, ...]
    ) -> Iterator[Batch]:
        for start in range(0, count, size):
            yield self._batch(G, count, slice(start, min(start + size, count)), labels, Draws, position)

    @torch.no_grad()
    def digest(self, G: nn.Module, conditional: bool) -> str:
        """It changes with the data, with what the task makes of it for G, and with the task's frozen nets."""
        digest, count = hashlib.sha256(self.data.fingerprint.encode()), min(len(self.data), _DIGESTED_SAMPLES)
        tensors: list[Any] = [weight for weight in self.task.parameters() if not weight.requires_grad]
        if not self.task.from_noise:
            labels = torch.zeros(count, dtype=torch.int64) if conditional else None  # The data's take their place.
            with private_randomness(0, self.device):
                for row in range(count):
                    batch = self._batch(G, count, slice(row, row + 1), labels, _Numbered, ("evaluation", "latents"))
                    tensors += filter(torch.is_tensor, [batch.reals, batch.condition, *batch.extras.values()])
        for tensor in tensors:  # Half precision hides the last bits, in which two machines may differ.
            digest.update(tensor.detach().float().half().cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _batch(
        self,
        G: nn.Module,
        count: int,
        rows: slice,
        labels: Tensor | None,
        kind: type[Draws],
        position: tuple[int | str, ...],
    ) -> Batch:
        dtype = next((weight.dtype for weight in G.parameters()), torch.float32)
        if self.task.from_noise:  # Only the shape is needed, and reading could cost more than generating.
            zero = torch.zeros((), device=self.device, dtype=dtype)
            samples = {"target": zero.expand(rows.stop - rows.start, *self.data.item_shape)}
            samples["label"] = zero if labels is None else labels[rows].to(self.device, _type_of(labels, dtype))
        else:
            stored = self.data.samples(spread_indices(len(self.data), count)[rows].tolist())
            samples = self.data.to_net(stored, self.device, dtype)
        draws = kind(position, count, rows, self.device, dtype)
        return self.task.prepare(G, Batch.of(samples, conditional=labels is not None, draws=draws))


def _type_of(labels: Tensor, floats: torch.dtype) -> torch.dtype:
    return floats if labels.is_floating_point() else labels.dtype
