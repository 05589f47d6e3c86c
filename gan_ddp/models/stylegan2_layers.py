"""StyleGAN2's layers. Weights are stored with unit variance and scaled when used: the equalised learning rate.

A leaky ReLU commutes with a positive factor, so its gain of sqrt(2) is folded into the weights before it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.convolution import compute_dtype, conv2d, widen, without_autocast
from gan_ddp.models.layers import per_channel
from gan_ddp.models.resampling import blur

SLOPE, GAIN = 0.2, 2**0.5


class Dense(nn.Module):
    """A linear layer in full precision. `rate` multiplies its learning rate."""

    def __init__(self, inputs: int, outputs: int, activate: bool = False, bias: float = 0, rate: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.activate = activate
        self.bias_scale = rate * (GAIN if activate else 1)
        self.weight_scale = self.bias_scale / inputs**0.5

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            x = torch.addmm(self.bias, x.to(self.bias), self.weight.T, beta=self.bias_scale, alpha=self.weight_scale)
        return F.leaky_relu(x, SLOPE) if self.activate else x


class EqualisedConv(nn.Module):
    """A convolution whose output is scaled by `gain`. With `activate`, it has a bias and a leaky ReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, halve: bool = False, activate: bool = True, gain: float = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if activate else None
        self.halve, self.padding = halve, kernel // 2
        self.bias_scale = gain * (GAIN if activate else 1)
        self.weight_scale = self.bias_scale / (inputs * kernel**2) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight_scale
        bias, slope = (None, None) if self.bias is None else (self.bias * self.bias_scale, SLOPE)
        if self.halve:
            return conv2d(blur(x, padding=1 + self.padding), weight, bias, stride=2, slope=slope)
        return conv2d(x, weight, bias, padding=self.padding, slope=slope)


class StyledConv(nn.Module):
    """A modulated and demodulated 3x3 convolution with noise, a bias and a leaky ReLU. Its output side is `size`.

    The paper gives each sample its own weights. Scaling the features before and after one shared convolution is
    the same thing, and much faster to train.
    """

    fixed_noise: Tensor

    def __init__(self, inputs: int, outputs: int, style_dim: int, size: int, double: bool) -> None:
        super().__init__()
        self.affine = Dense(style_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("fixed_noise", torch.randn(size, size))
        self.doubles, self.weight_scale = double, (9 * inputs) ** -0.5

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(w)
        weight = self.weight * self.weight_scale  # Demodulation cancels the scale, but fp16 needs it meanwhile.
        with without_autocast(x):
            demodulation = GAIN * (style.square() @ weight.square().sum((2, 3)).T + 1e-8).rsqrt()

        x = x * per_channel(style, x)
        if self.doubles:
            x = blur(conv2d(x, weight.transpose(0, 1), stride=2, transposed=True), padding=1, gain=4)
        else:
            x = conv2d(x, weight, padding=1)

        noise = self.fixed_noise
        if self.training:
            noise = torch.randn(x.shape[0], 1, *noise.shape, device=noise.device, dtype=noise.dtype)
        x = torch.addcmul(per_channel(GAIN * self.bias, x), x, per_channel(demodulation, x))
        return F.leaky_relu(x.add_((GAIN * self.noise_strength * noise).to(x.dtype)), SLOPE, inplace=True)


class ToImage(nn.Module):
    """A modulated 1x1 convolution without demodulation. The result is in full precision."""

    def __init__(self, inputs: int, channels: int, style_dim: int) -> None:
        super().__init__()
        self.affine = Dense(style_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(channels, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.weight_scale = inputs**-0.5

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return widen(conv2d(x * per_channel(self.affine(w), x), self.weight * self.weight_scale, self.bias))


def append_deviation(x: Tensor, group_size: int, parts: int) -> Tensor:
    """Add a channel that tells each sample how much its group of neighbours in the batch varies.

    The group is the largest, up to `group_size`, that divides a part, so that none spans two parts.
    """
    part, left_over = divmod(x.shape[0], parts)
    if left_over:
        raise ValueError(f"A batch of {x.shape[0]} does not have {parts} equal parts.")
    size = max(size for size in range(1, group_size + 1) if part % size == 0)
    groups = widen(x).unflatten(0, (-1, size))
    variance = (groups - groups.mean(1, keepdim=True)).square().mean(1, keepdim=True)
    deviation = (variance + 1e-8).sqrt().mean((2, 3, 4), keepdim=True)
    return torch.cat([x, deviation.to(compute_dtype(x)).expand(-1, size, 1, *x.shape[2:]).flatten(0, 1)], dim=1)
