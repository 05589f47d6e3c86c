"""The zoo's convolution: `F.conv2d` in its results, but channels-last and cheap under a gradient penalty."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.backend.autocast import is_autocast, without_autocast
from gan_ddp.backend.torch_internals import backward_reaches
from gan_ddp.distributed.global_mean import widen

__all__ = ["compute_dtype", "conv2d", "uses_own_gradients", "widen", "without_autocast"]
_MANY_WEIGHTS, _LARGE_MAPS = 2**19, 2**19


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    transposed: bool = False,
    slope: float | None = None,
) -> Tensor:
    """Convolve, and then apply a leaky ReLU if it has a `slope`."""
    dtype = compute_dtype(x)
    x, weight = x.to(dtype, memory_format=torch.channels_last), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    convolve = _Convolution.apply if uses_own_gradients() else _Convolution.forward
    return convolve(x, weight, bias, (stride, padding, groups, transposed), slope)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which autocast would convolve `x`."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype


def uses_own_gradients() -> bool:
    """Compilers and exporters get the stock operators, which they know how to transform."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _Convolution(torch.autograd.Function):
    """A convolution whose input gradient is recorded as a plain transposed convolution.

    A penalty differentiates that gradient again. The stock second derivative does so by using a whole feature map as
    a kernel, one group at a time, which is several times slower than the first derivative that we get this way.
    """

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple, slope: float | None) -> Tensor:
        stride, padding, groups, transposed = shape
        y = (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, stride, padding, groups=groups)
        return y if slope is None else F.leaky_relu(y, slope, inplace=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, weight, _, ctx.shape, ctx.slope = inputs
        ctx.save_for_backward(x, weight, None if ctx.slope is None else output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        stride, padding, groups, transposed = ctx.shape
        grad = grad.to(memory_format=torch.channels_last)
        if y is not None:  # Detached, or the second derivative would send zeros back through the whole net.
            grad = torch.ops.aten.leaky_relu_backward(grad, y.detach(), ctx.slope, True)
        grad_x = grad_weight = grad_bias = None
        if _is_wanted(ctx, 0) and transposed:
            grad_x = F.conv2d(grad, weight, None, stride, padding, groups=groups)
        elif _is_wanted(ctx, 0):
            uncovered = [(x.shape[axis] + 2 * padding - weight.shape[axis]) % stride for axis in (2, 3)]
            grad_x = F.conv_transpose2d(grad, weight, None, stride, padding, uncovered, groups)
        if _is_wanted(ctx, 1):
            grad_weight = _weight_gradient(grad, x, weight, ctx.shape)
        if _is_wanted(ctx, 2):
            grad_bias = grad.sum((0, 2, 3))
        return grad_x, grad_weight, grad_bias, None, None


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, shape: tuple) -> Tensor:
    stride, padding, groups, transposed = shape
    large, small = (grad, x) if transposed else (x, grad)
    if groups == 1 and _lacks_weight_kernel(x):
        if (
            weight.numel() >= _MANY_WEIGHTS
            and small.shape[2:].numel() <= 32 * 32
            and weight.shape[2] == weight.shape[3]
        ):
            matrix = small.transpose(0, 1).flatten(1) @ _patches(large, weight.shape[2], stride, padding)
            return matrix.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
        if large.shape[1:].numel() >= _LARGE_MAPS:
            grad, x, weight = grad.contiguous(), x.contiguous(), weight.contiguous()
    layout = ([stride] * 2, [padding] * 2, [1, 1], transposed, [0, 0], groups)
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *layout, [False, True, False])[1]


def _lacks_weight_kernel(x: Tensor) -> bool:
    """Without AVX-512, oneDNN's weight gradient in channels-last runs at half the rate of either way round it."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()
    return is_plain and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _patches(x: Tensor, side: int, stride: int, padding: int) -> Tensor:
    """A row for each position of a kernel."""
    windows = F.pad(x.permute(0, 2, 3, 1), (0, 0, *[padding] * 4)).unfold(1, side, stride).unfold(2, side, stride)
    return windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, side**2 * x.shape[1])


def _is_wanted(ctx: Any, index: int) -> bool:
    """Whether this backward pass uses an input's gradient. A penalty's first pass has no use for the weights'."""
    return ctx.needs_input_grad[index] and backward_reaches(ctx.next_functions[index][0])
