"""Batch norm over all ranks. Unlike `nn.SyncBatchNorm`, it runs on the CPU and has a second derivative."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gan_ddp.distributed.group import Group


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.mean(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Applying itself makes it differentiable to any order.
        return _MeanOverRanks.apply(gradient.contiguous(), ctx.group), None


class SynchronisedBatchNorm(_BatchNorm):
    """Takes over a batch norm's parameters and buffers. All ranks must bring equally many samples."""

    def __init__(self, local: _BatchNorm, group: Group) -> None:
        super().__init__(local.num_features, local.eps, local.momentum, local.affine, local.track_running_stats)
        self._parameters, self._buffers, self.group = local._parameters, local._buffers, group

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        local_variance, local_mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        # In float64, so that E[x^2] - E[x]^2 does not cancel.
        moments = torch.stack([local_mean.double(), local_variance.double() + local_mean.double().square()])
        mean, mean_square = _MeanOverRanks.apply(moments, self.group)
        mean, variance = mean.to(wide.dtype), (mean_square - mean.square()).clamp(min=0).to(wide.dtype)
        self._track(mean, variance, count=x.numel() // self.num_features * self.group.size)

        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(shape), wide, scale.view(shape)).to(x.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.add_((mean - self.running_mean) * share)
        self.running_var.add_((variance * count / max(count - 1, 1) - self.running_var) * share)


def synchronise_batch_norms(net: nn.Module, group: Group) -> None:
    """Replace every batch norm inside a net. The keys of its state dict stay as they are."""
    for name, child in net.named_children():
        if isinstance(child, _BatchNorm):
            setattr(net, name, SynchronisedBatchNorm(child, group))
        else:
            synchronise_batch_norms(child, group)
