"""Processes that act together, and the few collectives that the rest of the package needs."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gan_ddp.distributed.failures import Failure, LastWords, raise_agreed

T = TypeVar("T")


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def open_channels(ranks: list[int] | None, device: torch.device, timeout: timedelta) -> tuple[Any, Any]:
    """A group's two process groups: for tensors, and for control."""
    return dist.new_group(ranks, timeout, backend_for(device)), dist.new_group(ranks, timeout, "gloo")


@dataclass(frozen=True)
class Group:
    """`Group()` is one process on its own, and needs no `torch.distributed`."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    timeout: timedelta = timedelta(seconds=300)
    tensors: dist.ProcessGroup | None = None  # NCCL or gloo, for tensors on `device`.
    control: dist.ProcessGroup | None = None  # Always gloo, so that decisions never wait for a GPU.
    last_words: LastWords | None = None  # The world's.

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def subgroup(self, ranks: list[int]) -> "Group | None":
        """A group of some ranks of the world, or None outside it. All ranks call this."""
        tensors, control = open_channels(ranks, self.device, self.timeout)
        if self.rank not in ranks:
            return None
        if self.last_words:
            self.last_words.watch(tensors, control)
        place = (ranks.index(self.rank), len(ranks), self.local_rank, self.local_size)
        return Group(*place, self.device, self.timeout, tensors, control, self.last_words)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor, on the CPU or on `device`, by its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._channel(tensor))
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of a tensor over the ranks, outside autograd."""
        return self.sum_(tensor.detach().clone()) / self.size

    def broadcast_(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with the leader's."""
        if self.size > 1:
            for tensor in tensors:
                received = tensor.detach().contiguous()
                dist.broadcast(received, group=self._channel(tensor), group_src=0)
                tensor.detach().copy_(received)

    def any(self, flag: bool) -> bool:
        return bool(self.sum_(torch.tensor(int(flag))))

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: T) -> list[T]:
        """Every rank's picklable value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def share(self, value: T) -> T:
        """The leader's picklable value, on every rank."""
        box = [value if self.is_leader else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.control, group_src=0)
        return box[0]  # type: ignore[return-value]

    def together(self, work: Callable[[], T]) -> T:
        """Run local work on every rank and wait for all, however long it takes. If one fails, all raise.

        `work` must not use a collective. A rank that dies or freezes meanwhile still runs into the timeout.
        """
        if self.size == 1:
            return work()
        failure: Exception | None = None
        with self._heartbeat():
            try:
                result = work()
            except Exception as error:
                failure = error
        raise_agreed(failure, self.gather(Failure.of(failure, dist.get_rank())))
        return result

    def on_leader(self, work: Callable[[], T]) -> T:
        """Like `together`, but only the leader works, and every rank gets its picklable result."""
        return self.share(self.together(lambda: work() if self.is_leader else None))  # type: ignore[return-value]

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Ask "is anyone still busy?" in rounds much shorter than the timeout, until nobody is."""
        finished = threading.Event()
        pause = min(1.0, self.timeout.total_seconds() / 4)
        lost: list[Exception] = []

        def beat() -> None:
            try:
                while self.any(not finished.wait(pause)):
                    pass
            except RuntimeError as error:
                lost.append(error)
                if self.last_words:  # A failing rank will not wait for the work here to end.
                    self.last_words.exchange(None)

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        thread.start()
        yield
        finished.set()
        thread.join()
        if lost:
            raise lost[0]

    def _channel(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self.control if tensor.device.type == "cpu" else self.tensors
