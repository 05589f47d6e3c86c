"""`DistributedDataParallel`, with the settings that two nets in one loop need."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gan_ddp.distributed.world import join_launcher

# Broadcasting buffers at each forward costs a collective, and breaks two forwards before one backward.
_BUFFER_SWITCH = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # Renamed in torch 2.13.
    if name in inspect.signature(DistributedDataParallel.__init__).parameters
)


def wrap(net: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap G or D, on its device, before building its optimizer. All ranks leave with rank 0's weights and buffers.

    With no process group yet, this starts one: the launcher's, or one of this process alone. `options` go to DDP.
    """
    if not dist.is_initialized():
        join_launcher(next(net.parameters()).device)
    # Autograd lays each gradient out like its parameter; DDP also compares the strides of axes of length 1.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    options = {_BUFFER_SWITCH: False, "gradient_as_bucket_view": True} | options
    wrapped = DistributedDataParallel(net, **options)
    for buffer in net.buffers():
        dist.broadcast(received := buffer.contiguous(), group=wrapped.process_group, group_src=0)
        buffer.copy_(received)
    if not wrapped.find_unused_parameters:
        _settle_buckets(wrapped)
    return wrapped


def reaching_every_weight(loss: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """The same loss, whose backward tells DDP of all weights. Those that it does not depend on get zeros.

    DDP waits for every gradient. Its own search for unused weights sees only what the latest forward returned, so it
    fails on a D that is called twice and skips other layers each time, or that leaves a second head's output aside.
    """
    return _Reach.apply(loss, *weights)


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Total(nn.ParameterList):
    def forward(self) -> Tensor:
        return torch.stack([weight.sum() for weight in self if weight.requires_grad]).sum()

    __call__ = nn.Module.__call__


def _settle_buckets(wrapped: DistributedDataParallel) -> None:
    """Give DDP its first backward now.

    It regroups its buckets after that one, which changes the order of additions. A resumed run's first step would
    otherwise round differently from the same step of an unbroken run.
    """
    net = wrapped.module
    wrapped.module = _Total(net.parameters())
    with torch.enable_grad():
        wrapped().backward()
        wrapped().backward()  # The regrouping happens in the next forward.
    wrapped.module = net
    wrapped.zero_grad()
