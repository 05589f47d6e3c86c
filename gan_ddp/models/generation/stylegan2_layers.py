"""StyleGAN2's layers. Weights are stored with unit variance and scaled when used: the equalised learning rate.

A leaky ReLU commutes with a positive factor, so its gain of sqrt(2) is folded into the weights before it.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.ops.convolution import conv2d, widen, without_autocast
from gan_ddp.models.ops.labels import LabelEmbedding, require_labels
from gan_ddp.models.ops.layers import per_channel
from gan_ddp.models.ops.resampling import blur

SLOPE, GAIN = 0.2, 2**0.5
_STYLES_IN_MEAN = 256
MAPPING_RATE = 0.01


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


class Mapping(nn.Module):
    """From a latent and a class to a style of length `dim`, learning a hundred times slower than the rest."""

    def __init__(self, latent_dim: int, dim: int, depth: int, num_classes: int) -> None:
        super().__init__()
        self.latent_dim, self.dim = latent_dim, dim
        self.embed = LabelEmbedding(num_classes, dim) if num_classes else None
        sizes = [latent_dim + dim if num_classes else latent_dim] + [dim] * depth
        self.layers = nn.Sequential(*(Dense(*pair, activate=True, rate=MAPPING_RATE) for pair in pairwise(sizes)))

    def forward(self, z: Tensor, labels: Tensor | None) -> Tensor:
        inputs = [z] if self.embed is None else [z, self.embed(labels)]
        return self.layers(torch.cat([unit_mean_square(x) for x in inputs], dim=1))

    @property
    def takes_vectors(self) -> bool:
        return self.embed is not None and self.embed.takes_vectors

    def measure_mean_style(self, labels: Tensor | None) -> Tensor:
        """For each label. No running mean can be kept for every vector."""
        labels, seeded = require_labels(labels), torch.Generator().manual_seed(0)
        z = torch.randn(_STYLES_IN_MEAN, self.latent_dim, generator=seeded, device="cpu").to(next(self.parameters()))
        return torch.stack([self(z, label.expand(len(z), -1)).mean(0) for label in labels])


class EqualisedConv(nn.Module):
    """A convolution whose output is scaled by `gain`. With `activate`, it has a bias and a leaky ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        halve: bool = False,
        activate: bool = True,
        gain: float = 1,
        clamp: float | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if activate else None
        self.halve, self.padding, self.clamp = halve, kernel // 2, clamp and clamp * gain
        self.bias_scale = gain * (GAIN if activate else 1)
        self.weight_scale = self.bias_scale / (inputs * kernel**2) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight_scale
        bias, slope = (None, None) if self.bias is None else (self.bias * self.bias_scale, SLOPE)
        if self.halve:
            return clamped(conv2d(blur(x, padding=1 + self.padding), weight, bias, stride=2, slope=slope), self.clamp)
        return clamped(conv2d(x, weight, bias, padding=self.padding, slope=slope), self.clamp)


class StyledConv(nn.Module):
    """A modulated and demodulated 3x3 convolution with noise, a bias and a leaky ReLU. `size` is its output's.

    The paper gives each sample its own weights. Scaling the features before and after one shared convolution is
    the same thing, and much faster to train.
    """

    fixed_noise: Tensor

    def __init__(
        self, inputs: int, outputs: int, style_dim: int, size: tuple[int, int], double: bool, clamp: float | None
    ) -> None:
        super().__init__()
        self.affine = Dense(style_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("fixed_noise", torch.randn(size))
        self.doubles, self.weight_scale, self.clamp = double, (9 * inputs) ** -0.5, clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(w)
        weight = self.weight * self.weight_scale  # Demodulation cancels the scale, but fp16 needs it meanwhile.
        scale = demodulation(weight, style)

        x = x * per_channel(style, x)
        if self.doubles:
            x = blur(conv2d(x, weight.transpose(0, 1), stride=2, transposed=True), padding=1, gain=4)
        else:
            x = conv2d(x, weight, padding=1)

        noise = self.fixed_noise
        if self.training:
            noise = torch.randn(x.shape[0], 1, *noise.shape, device=noise.device, dtype=noise.dtype)
        x = torch.addcmul(per_channel(GAIN * self.bias, x), x, per_channel(scale, x))
        x = F.leaky_relu(x.add_((GAIN * self.noise_strength * noise).to(x.dtype)), SLOPE, inplace=True)
        return clamped(x, self.clamp)


class ToImage(nn.Module):
    """A modulated 1x1 convolution without demodulation. The result is in full precision."""

    def __init__(self, inputs: int, channels: int, style_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = Dense(style_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(channels, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.weight_scale, self.clamp = inputs**-0.5, clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        x = conv2d(x * per_channel(self.affine(w), x), self.weight * self.weight_scale, self.bias)
        return clamped(widen(x), self.clamp)


def demodulation(weight: Tensor, style: Tensor) -> Tensor:
    """What brings each output channel of each sample back to unit variance, times the leaky ReLU's gain."""
    with without_autocast(style):
        return GAIN * (style.square() @ weight.square().sum((2, 3)).T + 1e-8).rsqrt()


def unit_mean_square(rows: Tensor) -> Tensor:
    return rows * (rows.square().mean(1, keepdim=True) + 1e-8).rsqrt()


def clamped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)
