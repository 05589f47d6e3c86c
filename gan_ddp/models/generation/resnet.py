"""The residual generator and discriminator that WGAN-GP introduced, SNGAN took over and BigGAN extended."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.ops.convolution import widen
from gan_ddp.models.ops.labels import LabelEmbedding, TakesLabels, require_labels
from gan_ddp.models.ops.layers import Conv, first_map, per_channel
from gan_ddp.models.ops.resampling import average_pool, conv_then_pool, upsample_then_conv


class Generator(nn.Module):
    """`widths` has one entry a size, from `base` up."""

    def __init__(
        self, latent_dim: int, widths: list[int], channels: int, num_classes: int, base: tuple[int, int] = (4, 4)
    ) -> None:
        super().__init__()
        self.latent_dim, self.base = latent_dim, base
        self.project = nn.Linear(latent_dim, math.prod(base) * widths[0])
        self.blocks = nn.ModuleList(
            UpBlock(inputs, outputs, lambda width: ClassNorm(width, num_classes))
            for inputs, outputs in pairwise(widths)
        )
        self.to_image = image_head(widths[-1], channels)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        x = first_map(self.project(z), self.base)
        for block in self.blocks:
            x = block(x, labels)
        return self.to_image(x)


class Discriminator(nn.Module):
    """One block for each of `widths`, of which the first `halvings` pool. Labels enter by projection."""

    takes_parts = True

    def __init__(self, widths: list[int], halvings: int, channels: int, num_classes: int, average: bool) -> None:
        super().__init__()
        self.average = average
        self.blocks = nn.Sequential()
        for index, (inputs, outputs) in enumerate(pairwise([channels, *widths])):
            self.blocks.append(DownBlock(inputs, outputs, halve=index < halvings, first=index == 0))
        self.score = nn.Linear(widths[-1], 1)
        self.embed = LabelEmbedding(num_classes, widths[-1]) if num_classes else None

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        x = widen(F.relu(self.blocks(x)))
        features = x.mean((2, 3)) if self.average else x.sum((2, 3))
        direction = self.score.weight
        if self.embed is not None:
            direction = direction + self.embed(labels)
        return (features * direction).sum(1) + self.score.bias


class UpBlock(nn.Module):
    """Doubles the size. `norm(width)` makes a layer that takes the features and a condition."""

    def __init__(self, inputs: int, outputs: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(inputs), UpConv(inputs, outputs, 3)
        self.norm2, self.conv2 = norm(outputs), Conv(outputs, outputs, 3)
        self.shortcut = Conv(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor | None) -> Tensor:
        y = self.conv1(self.norm1(x, condition).relu_())
        y = self.conv2(self.norm2(y, condition).relu_())
        # A 1x1 convolution commutes with resampling, so it runs at the smaller size.
        return y + F.interpolate(self.shortcut(x), scale_factor=2).to(y.dtype)


class DownBlock(nn.Module):
    """May halve the size. The first block sees the image, so it does not begin with a ReLU."""

    def __init__(self, inputs: int, outputs: int, halve: bool, first: bool) -> None:
        super().__init__()
        self.halve, self.first = halve, first
        self.conv1 = Conv(inputs, outputs, 3, slope=0.0)
        self.conv2 = (DownConv if halve else Conv)(outputs, outputs, 3)
        self.shortcut = Conv(inputs, outputs, 1) if halve or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x if self.first else F.relu(x)))
        return y + self.shortcut(average_pool(x) if self.halve else x)


class UpConv(Conv):
    def forward(self, x: Tensor) -> Tensor:
        return upsample_then_conv(x, self.weight, self.bias)


class DownConv(Conv):
    def forward(self, x: Tensor) -> Tensor:
        return conv_then_pool(x, self.weight, self.bias)


class ClassNorm(TakesLabels):
    """Batch norm with a gain and a bias for each class, or the ordinary kind when there are no classes."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width, affine=not num_classes)
        if num_classes:
            self.gains = nn.Parameter(torch.ones(num_classes, width))
            self.biases = nn.Parameter(torch.zeros(num_classes, width))
        self.num_classes = num_classes

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        x = self.norm(x)
        if not self.num_classes:
            return x
        if self.takes_vectors:
            shares = self.shares(labels, self.num_classes)
            gain, bias = 1 + shares @ (self.gains - 1), shares @ self.biases
        else:
            gain, bias = (F.embedding(require_labels(labels), table) for table in (self.gains, self.biases))
        return torch.addcmul(per_channel(bias, x), x, per_channel(gain, x))


def image_head(width: int, channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), Conv(width, channels, 3), nn.Tanh())


def weighted_layers(net: nn.Module) -> list[nn.Conv2d | nn.Linear | nn.Embedding]:
    return [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear | nn.Embedding)]


def initialise(net: nn.Module) -> None:
    """Glorot's uniform weights, with a gain of sqrt(2) inside the residual branches, and zero biases."""
    branches = {
        conv for block in net.modules() if isinstance(block, UpBlock | DownBlock) for conv in (block.conv1, block.conv2)
    }
    for layer in weighted_layers(net):
        nn.init.xavier_uniform_(layer.weight, gain=2**0.5 if layer in branches else 1.0)
        if not isinstance(layer, nn.Embedding) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
