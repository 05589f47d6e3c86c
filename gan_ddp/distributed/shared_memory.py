"""Averaging through shared memory, for CPU ranks on one node.

gloo sends every byte through a socket, and the cores that copy it are the ones that should be training.
"""

import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from gan_ddp.distributed.group import Group

_FOLDER = Path("/dev/shm")


class SharedAverager:
    def __init__(self, group: Group, slots: Tensor) -> None:
        self._group, self._slots = group, slots  # One row of bytes a rank.

    @classmethod
    def create(cls, group: Group, capacity_bytes: int) -> "SharedAverager | None":
        """None, on all ranks, where memory cannot be shared."""
        if group.device.type != "cpu" or group.size == 1 or group.local_size != group.size:
            return None
        total = group.size * (capacity_bytes + -capacity_bytes % 64)
        if (path := group.share(_reserve(total) if group.is_leader else None)) is None:
            return None
        try:
            slots = torch.from_file(str(path), shared=True, size=total, dtype=torch.uint8) if path.exists() else None
            usable = not group.any(slots is None)
        finally:
            if group.is_leader:
                path.unlink()  # The mappings stay, and vanish with the processes however they end.
        return cls(group, slots.view(group.size, -1)) if usable and slots is not None else None

    def average_(self, vector: Tensor) -> Tensor:
        """Each rank averages one piece, and then copies the others' pieces."""
        me, size = self._group.rank, self._group.size
        others = [rank for rank in range(size) if rank != me]
        pieces = vector.tensor_split(size)
        slots = [slot.view(vector.dtype)[: len(vector)].tensor_split(size) for slot in self._slots]
        for other in others:
            slots[me][other].copy_(pieces[other])
        self._group.barrier()
        for other in others:
            pieces[me].add_(slots[other][me])
        slots[me][me].copy_(pieces[me].div_(size))
        self._group.barrier()
        for other in others:
            pieces[other].copy_(slots[other][other])
        return vector


def _reserve(size: int) -> Path | None:
    """Claim the space now: a container's /dev/shm is often small, and running out later would be a bus error."""
    try:
        descriptor, name = tempfile.mkstemp(prefix="gan_ddp-", dir=_FOLDER)
    except OSError:
        return None
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        Path(name).unlink()
        return None
    finally:
        os.close(descriptor)
    return Path(name)
