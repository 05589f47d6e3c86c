"""A rank's share of each global batch, read ahead and converted on the device."""

import itertools
import signal
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gan_ddp import console
from gan_ddp.data.order import Order
from gan_ddp.data.store.scanning import decoding_threads
from gan_ddp.data.training_set import Samples, TrainingSet
from gan_ddp.distributed.draws import derive_seed
from gan_ddp.distributed.world import STOP_SIGNALS

_HostBatch = tuple[Samples, Tensor]  # As they are stored, and a coin for each that says whether to mirror it.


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
        return self._data.samples(indices, seeds), torch.from_numpy(mirrored)


def _mirrored(values: Tensor, coins: Tensor) -> Tensor:
    return torch.where(coins.view(-1, *[1] * (values.ndim - 1)), values.flip(-1), values)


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
        self._data, self._batch_size, self._ahead = data, batch_size, ahead
        self._mirrored = [name for name, field in data.fields.items() if field.shape and name != "label"]
        self._flip = flip and all(data.fields[name].can_mirror for name in self._mirrored)  # Partners must still fit.
        self.device, self.dtype, self._channels_last = torch.device(device), dtype, channels_last
        self._on_cuda = self.device.type == "cuda"
        self._workers = min(4, decoding_threads()) * self._on_cuda if workers is None else workers
        self._shares = _Shares(data, seed, np.arange(batch_size)[rows])
        self._stream: Generator[_HostBatch, None, None] | None = None
        self._next_position = 0

    def at(self, position: int) -> Samples:
        """On the device, as the nets take them."""
        stream = self._stream
        if stream is None or position != self._next_position:
            self.close()
            stream = self._read_user_data(position) if self._data.uses_global_rng else self._read_ahead(position)
        self._stream = None  # A stream that raises is spent.
        stored, coins = next(stream)
        self._stream, self._next_position = stream, position + self._batch_size
        samples = {name: each.to(self.device, non_blocking=True) for name, each in stored.items()}
        if self._flip:
            coins = coins.to(self.device, non_blocking=True)
            samples |= {name: _mirrored(samples[name], coins) for name in self._mirrored}
        return self._data.to_net(samples, self.device, self.dtype, self._channels_last)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _read_ahead(self, start: int) -> Generator[_HostBatch, None, None]:
        def read(position: int) -> _HostBatch:
            if not self._on_cuda:
                return self._shares[position]
            with torch.cuda.device(self.device):  # Or pinning would open a context on GPU 0 from every rank.
                return apply_to_collection(self._shares[position], Tensor, Tensor.pin_memory)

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
