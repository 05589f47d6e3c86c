"""Synchronous parameter servers. Rank 0 holds the optimizers; the other ranks split the batch.

The server runs the same loop as the workers, on an empty share of the batch.
"""

from abc import abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from gan_ddp import console
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.strategies.base import Gradients, Outcome, Strategy, norm_key
from gan_ddp.strategies.tensors import (
    gradient_norm,
    laid_out_like,
    overwrite,
    pack,
    stored_buffers,
    unpack,
)


class SynchronousServer(Strategy):
    def __init__(self, world: Group) -> None:
        if world.size < 2:
            raise UserError(
                "A parameter server takes rank 0 and needs workers beside it. "
                "Launch it with torchrun and --nproc-per-node 2 or more."
            )
        super().__init__(world)
        self.workers, self.worker_count = world.subgroup(list(range(1, world.size))), world.size - 1

    def apply(self, phase: str, role: str, gradients: Gradients) -> Outcome:
        statistics, own = dict(gradients.statistics), list(gradients.by_name.values())
        self.loss_scales[role].unscale_(own)
        norms = own[0].new_zeros(self.group.size)
        norms[self.group.rank] = gradient_norm(own)
        finite = self.group.sum_(norms).isfinite().all()
        self.loss_scales[role].update(finite)
        if not finite:
            culprits = ", ".join(str(rank) for rank, norm in enumerate(norms) if not norm.isfinite())
            console.warn(f"Rejected a non-finite {role} gradient from worker {culprits}; the update is skipped.")
        elif self.group.is_leader:
            statistics[norm_key(role)] = self._serve(role, own)
            for rank in range(1, self.group.size):
                statistics[f"worker/{rank}/{norm_key(role)}"] = norms[rank]
                statistics[f"worker/{rank}/staleness"] = norms.new_zeros(())  # Nobody runs ahead here.
        else:
            self._submit(role, own)
        return Outcome(statistics, finite)

    @abstractmethod
    def _serve(self, role: str, zeros: list[Tensor]) -> Tensor:
        """Average the workers' gradients and buffers, step, and send the weights back. Returns the gradient's norm."""

    @abstractmethod
    def _submit(self, role: str, gradients: list[Tensor]) -> None:
        """Send gradients and buffers, and receive the new weights."""

    def _holds_optimizers(self) -> bool:
        return self.group.is_leader

    def _weights(self, role: str) -> list[Tensor]:
        return list(self.weights[role].values())

    def _buffers(self, role: str) -> list[Tensor]:
        return list(stored_buffers(self.nets[role]).values())


class CollectiveServer(SynchronousServer):
    """One `reduce` up and one `broadcast` down."""

    def _serve(self, role: str, zeros: list[Tensor]) -> Tensor:
        weights, buffers = self._weights(role), self._buffers(role)
        total = pack([*zeros, *map(torch.zeros_like, buffers)])
        dist.reduce(total, group=self.group.tensors, group_dst=0)
        means = unpack(total.div_(self.worker_count), weights + buffers)
        gradients = means[: len(weights)]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = laid_out_like(weight, gradient)
        overwrite(buffers, means[len(weights) :])
        norm = gradient_norm(gradients)
        self._clip_(role, self.optimizers[role].gradients(), norm)
        self.optimizers[role].step(norm.isfinite())
        dist.broadcast(pack(weights + buffers), group=self.group.tensors, group_src=0)
        return norm

    def _submit(self, role: str, gradients: list[Tensor]) -> None:
        state = self._weights(role) + self._buffers(role)
        message = pack(gradients + self._buffers(role))
        dist.reduce(message, group=self.group.tensors, group_dst=0)
        dist.broadcast(message, group=self.group.tensors, group_src=0)
        overwrite(state, unpack(message, state))
