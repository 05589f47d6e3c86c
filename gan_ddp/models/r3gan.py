"""R3GAN (Huang et al., arXiv:2501.05441): G and D are mirrored ResNets without normalisation."""

import math
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount
from gan_ddp.models.convolution import widen, without_autocast
from gan_ddp.models.layers import Conv, per_channel, require_labels, tapered_widths
from gan_ddp.models.resampling import bilinear_down, bilinear_up

SLOPE = 0.2
Layer = TypeVar("Layer", bound=nn.Conv2d | nn.Linear)


def build(
    resolution: int,
    channels: int,
    num_classes: int,
    width: PositiveCount = 768,
    latent_dim: PositiveCount = 64,
    blocks: PositiveCount = 2,
    group_size: PositiveCount = 16,
    taper_from: PositiveCount = 32,
) -> tuple[nn.Module, nn.Module]:
    """Inverted bottlenecks with grouped convolutions and bilinear resampling, and no normalisation.

    Each size has `blocks` residual blocks, whose 3x3 convolutions mix up to `group_size` channels.
    """
    widths = tapered_widths(resolution, width, taper_from)
    return (
        Generator(latent_dim, widths, blocks, group_size, channels, num_classes),
        Discriminator(widths[::-1], blocks, group_size, channels, num_classes),
    )


class Generator(nn.Module):
    """The latent scales a learned 4x4 map, channel by channel."""

    def __init__(
        self, latent_dim: int, widths: list[int], blocks: int, group_size: int, channels: int, num_classes: int
    ) -> None:
        super().__init__()
        self.latent_dim = latent_dim
        self.embed = _embedding(num_classes, latent_dim, gain=1.0)
        self.project = _initialised(nn.Linear(latent_dim * (2 if num_classes else 1), widths[0], bias=False))
        self.basis = nn.Parameter(torch.randn(widths[0], 4, 4))
        self.stages = nn.ModuleList(_stage(width, blocks, group_size, len(widths)) for width in widths)
        self.transitions = nn.ModuleList(_transition(*pair) for pair in pairwise(widths))
        self.to_image = _initialised(Conv(widths[-1], channels, 1, bias=False))

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.embed is not None:
            z = torch.cat([z, self.embed(require_labels(labels))], dim=1)
        scales = self.project(z)
        x = (per_channel(scales, scales) * self.basis.to(scales.dtype)).contiguous(memory_format=torch.channels_last)
        for level, stage in enumerate(self.stages):
            x = stage(bilinear_up(self.transitions[level - 1](x)) if level else x)
        return self.to_image(x)


class Discriminator(nn.Module):
    """Each channel's 4x4 map is matched against a learned one. Labels enter by projection."""

    takes_parts = True

    def __init__(self, widths: list[int], blocks: int, group_size: int, channels: int, num_classes: int) -> None:
        super().__init__()
        width = widths[-1]
        self.from_image = _initialised(Conv(channels, widths[0], 1, bias=False))
        self.stages = nn.ModuleList()
        for inputs, outputs in pairwise([widths[0], *widths]):
            self.stages.append(
                nn.Sequential(_transition(inputs, outputs), *_stage(outputs, blocks, group_size, len(widths)))
            )
        self.basis = Match(width)
        self.score = _initialised(nn.Linear(width, width if num_classes else 1, bias=False))
        self.embed = _embedding(num_classes, width, gain=width**-0.5)

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        x = self.from_image(x)
        for level, stage in enumerate(self.stages):
            x = stage(bilinear_down(x) if level else x)
        with without_autocast(x):
            scores = self.score(self.basis(x))
        return scores.squeeze(1) if self.embed is None else (scores * self.embed(require_labels(labels))).sum(1)


class Block(nn.Module):
    """Widen, mix neighbours in groups, narrow again. `depth` counts the blocks of the whole net.

    Fixup initialisation stands in for normalisation: the block starts as the identity, with small inner weights.
    """

    def __init__(self, width: int, group_size: int, depth: int) -> None:
        super().__init__()
        inner = 2 * width
        groups = inner // math.gcd(inner, group_size)
        gain = nn.init.calculate_gain("leaky_relu", SLOPE) * depth**-0.25
        self.expand = _initialised(Conv(width, inner, 1, slope=SLOPE), gain)
        self.mix = _initialised(Conv(inner, inner, 3, groups=groups, slope=SLOPE), gain)
        self.contract = _initialised(Conv(inner, width, 1, bias=False), 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.mix(self.expand(x))).add_(x)


class Match(nn.Module):
    """A depthwise 4x4 convolution of a 4x4 map. It has one position, so it is a weighted sum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 4, 4) / 4)

    def forward(self, x: Tensor) -> Tensor:
        return (widen(x) * self.weight).sum((2, 3))


def _stage(width: int, blocks: int, group_size: int, stages: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width, group_size, blocks * stages) for _ in range(blocks)))


def _transition(inputs: int, outputs: int) -> nn.Module:
    return nn.Identity() if inputs == outputs else _initialised(Conv(inputs, outputs, 1, bias=False))


def _embedding(num_classes: int, dim: int, gain: float) -> nn.Embedding | None:
    """Initialised as a linear layer on a one-hot class would be."""
    if not num_classes:
        return None
    embedding = nn.Embedding(num_classes, dim)
    nn.init.normal_(embedding.weight, std=gain / num_classes**0.5)
    return embedding


def _initialised(layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
