"""Batch norm over all ranks. Unlike `nn.SyncBatchNorm`, it runs on the CPU and has a second derivative."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gan_ddp.distributed.global_mean import mean_over_ranks, widen
from gan_ddp.distributed.group import Group
from gan_ddp.torch_internals import BatchNorm


class SynchronisedBatchNorm(BatchNorm):
    """Takes over a batch norm's parameters and buffers. All ranks must bring equally many samples."""

    def __init__(self, local: BatchNorm, group: Group) -> None:
        super().__init__(local.num_features, local.eps, local.momentum, local.affine, local.track_running_stats)
        self.group = group
        for name, tensor in local.state_dict(keep_vars=True).items():
            setattr(self, name, tensor)
        self.train(local.training)

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        wide = widen(x)
        local_variance, local_mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        # In float64, so that E[x^2] - E[x]^2 does not cancel.
        moments = torch.stack([local_mean.double(), local_variance.double() + local_mean.double().square()])
        mean, mean_square = mean_over_ranks(moments, self.group)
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


@contextmanager
def synchronised_batch_norms(net: nn.Module, group: Group) -> Iterator[None]:
    """Replace every batch norm inside a net for a while. The keys of its state dict stay as they are."""
    places = [(owner, *child) for owner in net.modules() for child in owner.named_children()]
    norms = [(owner, name, layer) for owner, name, layer in places if isinstance(layer, BatchNorm)]
    for owner, name, layer in norms:
        setattr(owner, name, SynchronisedBatchNorm(layer, group))
    try:
        yield
    finally:
        for owner, name, layer in norms:
            setattr(owner, name, layer)
