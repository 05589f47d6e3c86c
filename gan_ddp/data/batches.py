"""A rank's share of each global batch, read ahead and converted on the device."""

import itertools
import signal
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gan_ddp import console
from gan_ddp.data.cache.scanning import decoding_threads
from gan_ddp.data.order import Order
from gan_ddp.data.pixels import to_float
from gan_ddp.data.training_set import Samples, TrainingSet
from gan_ddp.distributed.draws import derive_seed
from gan_ddp.distributed.world import STOP_SIGNALS

_HostBatch = dict[str, Tensor]  # The fields of `Samples`, with images as N x H x W x C, and "mirrored".


class _Shares(Dataset[_HostBatch]):
    """Indexed by the position of a global batch in the stream."""

    def __init__(self, data: TrainingSet, seed: int, rows: np.ndarray) -> None:
        self._data, self._seed, self._rows = data, seed, rows
        self._order = Order(len(data), seed)

    def __getitem__(self, position: int) -> _HostBatch:
        positions = position + self._rows
        indices, mirrored = self._order.at(positions)
        is_random = self._data.uses_seeds or self._data.uses_global_rng
        seeds = [derive_seed(self._seed, "item", p) for p in positions.tolist()] if is_random else None
        fields = self._data.samples(indices, seeds)._asdict() | {"mirrored": torch.from_numpy(mirrored)}
        return {
            name: value.permute(0, 2, 3, 1).contiguous() if value.dtype == torch.uint8 else value
            for name, value in fields.items()
            if value is not None
        }


class Batches:
    """The global batch at a position is the next `batch_size` images of the stream. This rank gets `rows` of it.

    `workers` processes read a user's data set. By default there are some beside a GPU, and none where the CPU trains.
    Other data is read by a thread, `ahead` batches early.
    """

    def __init__(
        self,
        data: TrainingSet,
        seed: int,
        batch_size: int,
        rows: slice,
        flip: bool,
        device: torch.device | str,
        dtype: torch.dtype = torch.float32,
        workers: int | None = None,
        ahead: int = 1,
        channels_last: bool = True,
    ) -> None:
        if len(data) < batch_size:
            console.warn(f"The data has {len(data)} images, fewer than a batch of {batch_size}, so they repeat in it.")
        self._data, self._batch_size, self._flip, self._ahead = data, batch_size, flip, ahead
        self.device, self.dtype, self._channels_last = torch.device(device), dtype, channels_last
        self._on_cuda = self.device.type == "cuda"
        self._workers = min(4, decoding_threads()) * self._on_cuda if workers is None else workers
        self._shares = _Shares(data, seed, np.arange(batch_size)[rows])
        self._stream: Generator[_HostBatch, None, None] | None = None
        self._next_position = 0

    def at(self, position: int) -> tuple[Tensor, Tensor]:
        return self.samples_at(position)[:2]

    def samples_at(self, position: int) -> Samples:
        """On the device. Images are in [-1, 1]."""
        stream = self._stream
        if stream is None or position != self._next_position:
            self.close()
            stream = self._read_user_data(position) if self._data.uses_global_rng else self._read_ahead(position)
        self._stream = None  # A stream that raises is spent.
        fields = {name: value.to(self.device, non_blocking=True) for name, value in next(stream).items()}
        self._stream, self._next_position = stream, position + self._batch_size
        # A user's floats are never mirrored, so their partners must not be.
        flip = self._flip and self._data.is_images and fields.get("inputs", fields["items"]).dtype == torch.uint8

        def convert(items: Tensor) -> Tensor:
            if items.dtype != torch.uint8:
                return items.to(self.dtype)
            if flip:
                items = torch.where(fields["mirrored"].view(-1, 1, 1, 1), items.flip(2), items)
            images = to_float(items, self.dtype).permute(0, 3, 1, 2)
            return images if self._channels_last else images.contiguous()

        inputs = convert(fields["inputs"]) if "inputs" in fields else None
        return Samples(convert(fields["items"]), fields["labels"], inputs)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _read_ahead(self, start: int) -> Generator[_HostBatch, None, None]:
        def read(position: int) -> _HostBatch:
            if not self._on_cuda:
                return self._shares[position]
            with torch.cuda.device(self.device):  # Or pinning would open a context on GPU 0 from every rank.
                return {name: value.pin_memory() for name, value in self._shares[position].items()}

        with ThreadPoolExecutor(1, "prefetch") as thread:
            positions = itertools.count(start, self._batch_size)
            coming = deque(thread.submit(read, position) for position in itertools.islice(positions, self._ahead))
            for position in positions:
                batch = coming.popleft().result()
                coming.append(thread.submit(read, position))
                yield batch

    def _read_user_data(self, start: int) -> Generator[_HostBatch, None, None]:
        """A thread would share the global generators with the nets, so this reads in processes, or not ahead at all."""
        yield from DataLoader(
            self._shares,
            batch_size=None,
            sampler=itertools.count(start, self._batch_size),
            num_workers=self._workers,
            pin_memory=self._on_cuda,
            generator=torch.Generator(),
            worker_init_fn=_ignore_stop_signals,
        )


def _ignore_stop_signals(worker: int) -> None:
    """torchrun signals a rank's whole process group, and the rank needs its readers to finish the step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
