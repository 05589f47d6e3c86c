"""Which GPU a process takes. GPUs are told apart by identity, as each rank may see and number them differently."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from gan_ddp.errors import UserError

Gpus = dict[str, int]  # Indices by identity, the preferred one first.


def visible_gpus(wanted: str) -> Gpus:
    """None for the CPU. A rank prefers the one that the user's script has chosen, or else that of its LOCAL_RANK."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return {}
    if not (total := torch.cuda.device_count()):
        raise UserError("There is no usable GPU here. Set train.device=cpu.")
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    first = bound.index if bound else torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", "0"))
    return {_identity(index % total): index % total for index in range(first, first + total)}


def _identity(index: int) -> str:
    gpu: Any = torch.cuda.get_device_properties(index)
    return f"{socket.gethostname()} {gpu.pci_bus_id} {gpu.uuid}"


def check_one_kind(seen: Sequence[Gpus]) -> None:
    with_gpu = [bool(gpus) for gpus in seen]
    if len(set(with_gpu)) > 1:
        raise UserError(
            f"Rank {with_gpu.index(True)} has a GPU, and rank {with_gpu.index(False)} has none. "
            "Check its driver and CUDA_VISIBLE_DEVICES, or set train.device=cpu on all."
        )


def deal_gpus(seen: Sequence[Gpus]) -> list[int]:
    """Each rank's index of the first GPU that it sees and no earlier rank has. NCCL cannot share one."""
    taken: dict[str, int] = {}
    for rank, gpus in enumerate(seen):
        if (free := next((gpu for gpu in gpus if gpu not in taken), None)) is None:
            rivals = sum(bool(gpus.keys() & other.keys()) for other in seen)
            raise UserError(
                f"Rank {rank}'s node has {len(gpus)} GPU(s) for {rivals} rank(s), and each rank needs its own. "
                "Lower --nproc-per-node, or set train.device=cpu."
            )
        taken[free] = gpus[free]
    return list(taken.values())


@contextmanager
def least_used_gpu(gpus: Gpus) -> Iterator[int]:
    """For processes that start apart. Each locks a seat at a GPU, and none takes a second while a first is free."""
    for seat in count():
        for gpu, index in gpus.items():
            name = hashlib.sha256(f"{Path.home()} {gpu} {seat}".encode()).hexdigest()[:16]  # One set for each user.
            lock = FileLock(Path(tempfile.gettempdir(), f"gan_ddp-gpu-{name}.lock"), blocking=False)
            with suppress(Timeout):
                lock.acquire()
            if lock.is_locked:
                try:
                    yield index
                    return
                finally:
                    lock.release()
