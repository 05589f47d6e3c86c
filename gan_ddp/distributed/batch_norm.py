"""Batch norm over all ranks. Unlike `nn.SyncBatchNorm`, it runs on the CPU and has a second derivative."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gan_ddp.distributed.global_mean import mean_over_ranks
from gan_ddp.distributed.group import Group


@contextmanager
def synchronised(layers: Iterable[nn.Module], group: Group) -> Iterator[None]:
    """Inside the block, the `F.batch_norm` that these layers call spans the ranks. A subclass keeps its own forward."""
    mode = _Synchronising(group)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(mode.begin))
            hooks.enter_context(layer.register_forward_hook(mode.end, prepend=True, always_call=True))
        yield


class _Synchronising(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def begin(self, *_: object) -> None:
        self.__enter__()

    def end(self, *_: object) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs.pop("training"):
            return _batch_norm(self._group, *args, **kwargs)
        return func(*args, **kwargs or {})


def _batch_norm(
    group: Group,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """All ranks must bring equally many samples."""
    local_mean, local_variance = _Moments.apply(x, eps)
    # In float64, so that E[x^2] - E[x]^2 does not cancel.
    moments = torch.stack([local_mean.double(), local_variance.double() + local_mean.double().square()])
    mean, mean_square = mean_over_ranks(moments, group)
    mean, variance = (each.to(local_mean.dtype) for each in (mean, (mean_square - mean.square()).clamp(min=0)))
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1] * group.size
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * (count / max(count - 1, 1)), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(x, scale, (0 if bias is None else bias) - mean * scale)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by batch norm's own kernels. With `var_mean`, the layer is 7 times as slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ones = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))  # The moments get its type.
        _, mean, inverse_deviation = torch.native_batch_norm(x, ones, ones, None, None, True, 0.0, eps)
        ctx.save_for_backward(x, mean)
        return mean, inverse_deviation**-2 - eps

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (x, mean), (of_mean, of_variance) = ctx.saved_tensors, gradients
        count = x.numel() // x.shape[1]
        return _affine(x, 2 * of_variance / count, (of_mean - 2 * of_variance * mean) / count), None


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """A scale and a shift for each channel, in one pass that keeps the type of `x`."""
    return torch.native_batch_norm(x, scale, shift, torch.zeros_like(scale), torch.ones_like(scale), False, 0.0, 0.0)[0]
