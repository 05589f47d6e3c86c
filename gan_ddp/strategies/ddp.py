"""The default strategy: every rank holds both nets, and DDP averages their gradients."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from gan_ddp.distributed.group import Group
from gan_ddp.distributed.shared_memory import SharedAverager
from gan_ddp.objectives.batch import Role
from gan_ddp.strategies.base import Closure, Outcome, Strategy, norm_key
from gan_ddp.strategies.tensors import gradient_norm, trained_parameters

# Broadcasting buffers at each forward costs a collective, and breaks two forwards before one backward.
_BUFFER_SWITCH = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # Renamed in torch 2.13.
    if name in inspect.signature(DistributedDataParallel.__init__).parameters
)


class DDPStrategy(Strategy):
    def __init__(self, world: Group, bucket_megabytes: float, compress_gradients: bool, shared_memory: bool) -> None:
        super().__init__(world)
        self._bucket_megabytes, self._compress_gradients = bucket_megabytes, compress_gradients
        self._shared_memory = shared_memory and not compress_gradients

    def wrap(self, net: nn.Module, has_unused_parameters: bool) -> nn.Module:
        # Autograd lays each gradient out like its parameter; DDP also compares the strides of axes of length 1.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        self.group.broadcast_(net.buffers())
        size = sum(parameter.nbytes for parameter in trained_parameters(net).values())
        averager = SharedAverager.create(self.group, size) if self._shared_memory else None
        # Small buckets let a network overlap with backward. Cores that do the averaging themselves gain nothing by it.
        bucket_megabytes = self._bucket_megabytes if averager is None else size / 2**20 + 1
        options: dict[str, Any] = {_BUFFER_SWITCH: False, "bucket_cap_mb": bucket_megabytes}
        wrapped = DistributedDataParallel(
            net,
            process_group=self.group.tensors,
            gradient_as_bucket_view=True,
            find_unused_parameters=has_unused_parameters,
            **options,
        )
        if not has_unused_parameters:
            _settle_buckets(wrapped)
        if averager is not None:
            wrapped.register_comm_hook(averager, _average_in_shared_memory)
        elif self._compress_gradients:
            wrapped.register_comm_hook(self.group.tensors, _average_as_bf16)
        return wrapped

    def update(self, phase: str, role: Role, closures: Sequence[Closure]) -> Outcome:
        net, optimizer = cast(DistributedDataParallel, self.nets[role]), self.optimizers[role]
        statistics: dict[str, Tensor] = {}
        for closure in closures:
            with nullcontext() if closure is closures[-1] else net.no_sync():
                self._backward(role, closure, statistics)
        self.loss_scales[role].unscale_(optimizer.gradients())
        # One rank's infinity is in every rank's average, so all decide alike with no further collective.
        norm = gradient_norm(optimizer.gradients())
        finite = norm.isfinite()
        statistics |= self._before_step(phase, role, norm, len(closures))
        optimizer.step(finite)
        self.loss_scales[role].update(finite)
        return Outcome(statistics | {norm_key(role): norm}, finite)

    def _before_step(self, phase: str, role: Role, norm: Tensor, micro_batches: int) -> dict[str, Tensor]:
        """A last chance to change the optimizer's options, with the averaged gradient at hand."""
        return {}


def _average_in_shared_memory(averager: SharedAverager, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(averager.average_(bucket.buffer()))
    return done


def _average_as_bf16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # Under its own name, DDP refuses this hook in a build without NCCL, though gloo can run it.
    return bf16_compress_hook(group, bucket)


def _settle_buckets(wrapped: DistributedDataParallel) -> None:
    """Give DDP its first backward now.

    It regroups its buckets after that one, which changes the order of additions. A resumed run's first step would
    otherwise round differently from the same step of an unbroken run.
    """
    parameters = trained_parameters(wrapped).values()
    with patch.object(wrapped, "_run_ddp_forward", lambda: torch.stack([each.sum() for each in parameters]).sum()):
        wrapped().backward()
        wrapped().backward()  # The regrouping happens in the next forward.
    wrapped.zero_grad()
