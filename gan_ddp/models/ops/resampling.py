"""Doubling and halving feature maps, by a box filter or by the bilinear filter [1, 3, 3, 1]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.models.ops.blurring import Filter, apply_filter
from gan_ddp.models.ops.convolution import conv2d, uses_own_gradients, without_autocast

Map = Callable[[Tensor], Tensor]


def upsample_then_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Nearest-neighbour doubling and then a 3x3 convolution, as one 4x4 transposed one: 4/9 of the work."""
    return conv2d(x, _box_sum(weight).flip(2, 3).transpose(0, 1), bias, stride=2, padding=1, transposed=True)


def conv_then_pool(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3x3 convolution and then 2x2 average pooling, as one strided 4x4 convolution: 4/9 of the work."""
    return conv2d(x, _box_sum(weight / 4), bias, stride=2, padding=1)


def average_pool(x: Tensor) -> Tensor:
    return linear_map(x, partial(F.avg_pool2d, kernel_size=2), lambda grad: _repeat(grad / 4))


def bilinear_up(x: Tensor) -> Tensor:
    """Double the size, with zeros beyond the border."""
    return linear_map(x, partial(_spread, gain=4), partial(_gather, gain=4))


def bilinear_down(x: Tensor) -> Tensor:
    """Halve the size, with zeros beyond the border."""
    return linear_map(x, partial(_gather, gain=1), partial(_spread, gain=1))


def blur(x: Tensor, padding: int, gain: float = 1) -> Tensor:
    """The bilinear filter alone, to go before a strided convolution or after a transposed one."""
    filtered = partial(_filter, taps=4, gain=gain)
    return linear_map(x, partial(filtered, padding=padding), partial(filtered, padding=3 - padding))


def _box_sum(weight: Tensor) -> Tensor:
    """A kernel convolved with a 2x2 box of ones."""
    weight = F.pad(weight, (0, 0, 1, 0)) + F.pad(weight, (0, 0, 0, 1))
    return F.pad(weight, (1, 0)) + F.pad(weight, (0, 1))


def _repeat(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2)


def _gather(x: Tensor, gain: float) -> Tensor:
    return _filter(x, taps=4, gain=gain, padding=1, stride=2)


def _spread(x: Tensor, gain: float) -> Tensor:
    """The transpose of `_gather`, from [1, 3, 3, 1] = [1, 1] * [1, 2, 1]."""
    return _filter(_repeat(x), taps=3, gain=gain / 4, padding=1)


def _filter(x: Tensor, taps: int, gain: float, padding: int, stride: int = 1) -> Tensor:
    return apply_filter(x, Filter(taps, gain, padding, stride))


def linear_map(x: Tensor, apply: Map, transpose: Map) -> Tensor:
    """`apply(x)`, for a map without weights. Its gradients need nothing saved."""
    x = x.to(memory_format=torch.channels_last)  # A gradient in the other layout would slow every sum that it meets.
    with without_autocast(x):
        return _LinearMap.apply(x, apply, transpose) if uses_own_gradients() else apply(x)


class _LinearMap(torch.autograd.Function):
    """A fixed linear map whose gradient is its given transpose, and so on to any order.

    Only forward kernels run. The backward ones of a strided depthwise convolution are far slower on a CPU.
    """

    @staticmethod
    def forward(x: Tensor, apply: Map, transpose: Map) -> Tensor:
        return apply(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.maps = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        apply, transpose = ctx.maps
        return linear_map(grad, transpose, apply), None, None
