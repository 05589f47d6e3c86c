"""Carrying sharded state to and from the one ordinary checkpoint, a tensor at a time: no rank ever holds all of it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from gan_ddp.distributed.group import Group
from gan_ddp.storage.runs.checkpoint_file import net_key
from gan_ddp.storage.runs.disk_buffer import ALIGNMENT, DiskBuffer, release_pages
from gan_ddp.storage.runs.folder import RunFolder, writing
from gan_ddp.strategies.block_map import tensors_in
from gan_ddp.strategies.tensors import is_sharded, shard_like, whole


def gather_state(state: dict[str, Any], group: Group, folder: Path) -> dict[str, Any]:
    """All ranks call this. The leader gets a copy with whole tensors, which lie in `folder` and not in memory."""

    def open_buffer() -> DiskBuffer:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            return DiskBuffer(folder, sum(each.numel() * each.element_size() + ALIGNMENT for each in tensors_in(state)))

    def keep(tensor: Tensor) -> Tensor | None:
        tensor = whole(tensor)
        return buffer.keep(tensor) if buffer else None

    def seal() -> None:
        assert buffer is not None
        with writing(folder):
            buffer.seal()

    buffer = group.together(lambda: open_buffer() if group.is_leader else None)
    gathered = apply_to_collection(state, Tensor, keep)
    group.on_leader(seal)
    return gathered


class _Ticket(NamedTuple):
    """Stands for one of the leader's tensors."""

    number: int
    shape: torch.Size


class HeldCheckpoint:
    """Locks the run folder. All ranks learn the `outline` of its newest checkpoint, whose tensors the leader holds."""

    def __init__(self, folder: RunFolder, group: Group) -> None:
        self._group, self._tensors = group, list[Tensor]()

        def ticket(tensor: Tensor) -> _Ticket:
            self._tensors.append(tensor)
            return _Ticket(len(self._tensors) - 1, tensor.shape)

        self.outline = group.on_leader(lambda: apply_to_collection(folder.acquire(on_disk=True), Tensor, ticket))

    def deal(self, nets: dict[str, nn.Module]) -> dict[str, Any]:
        """The checkpoint, with whatever belongs to a sharded weight sharded like it. This can be done once."""
        checkpoint, self.outline = self.outline, None
        for role, net in nets.items():
            tables = [checkpoint[net_key(role)], checkpoint["strategy"]["optimizers"][role]]
            tables += [checkpoint["generator_ema"]] if role == "generator" else []
            for name, weight in net.named_parameters():
                for table in (each for each in tables if name in each):
                    table[name] = apply_to_collection(table[name], _Ticket, self._redeem, like=weight)
        checkpoint = apply_to_collection(checkpoint, _Ticket, self._redeem)
        self._tensors.clear()
        return checkpoint

    def _redeem(self, ticket: _Ticket, like: Tensor | None = None) -> Tensor | None:
        tensor = self._tensors[ticket.number].clone() if self._group.is_leader else None
        release_pages()
        if like is not None and is_sharded(like) and like.shape == ticket.shape:
            return shard_like(like, tensor)
        return self._group.share(tensor)
