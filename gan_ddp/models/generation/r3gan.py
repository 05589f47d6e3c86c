"""R3GAN (Huang et al., arXiv:2501.05441): G and D are mirrored ResNets without normalisation."""

import math
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.ops.convolution import widen, without_autocast
from gan_ddp.models.ops.labels import LabelEmbedding
from gan_ddp.models.ops.layers import Conv, one_for_each, per_channel, tapered_widths
from gan_ddp.models.ops.resampling import bilinear_down, bilinear_up

SLOPE = 0.2
Layer = TypeVar("Layer", bound=nn.Conv2d | nn.Linear)


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 768,
    latent_dim: PositiveCount = 64,
    blocks: PositiveCount | list[PositiveCount] = 2,
    group_size: PositiveCount | list[PositiveCount] = 16,
    taper_from: PositiveCount = 32,
    widths: list[PositiveCount] | None = None,
    expansion: PositiveCount = 2,
    embedding_dim: PositiveCount | None = None,
    projection_dim: PositiveCount | None = None,
) -> Blueprint:
    """Inverted bottlenecks with grouped convolutions and bilinear resampling, and no normalisation.

    Each size has `blocks` residual blocks, whose 3x3 convolutions mix up to `group_size` channels.
    """
    sizes = pyramid("r3gan", resolution)
    levels = sizes.doublings + 1
    widths = one_for_each(widths or tapered_widths(sizes.nominal_side, width, taper_from), levels, "widths")
    blocks, group_size = one_for_each(blocks, levels, "blocks"), one_for_each(group_size, levels, "group_size")
    stages = [Stage(*each, expansion, sum(blocks)) for each in zip(widths, blocks, group_size, strict=True)]
    return Blueprint(
        lambda: Generator(latent_dim, sizes.base, stages, channels, num_classes, embedding_dim or latent_dim),
        lambda: Discriminator(sizes.base, stages[::-1], channels, num_classes, projection_dim or widths[0]),
    )


class Stage(NamedTuple):
    """The blocks at one size. `depth` counts those of the whole net."""

    width: int
    length: int
    group_size: int
    expansion: int
    depth: int

    def blocks(self) -> list[nn.Module]:
        return [Block(self.width, self.group_size, self.depth, self.expansion) for _ in range(self.length)]


class Generator(nn.Module):
    """The latent scales a learned first map, channel by channel."""

    def __init__(
        self,
        latent_dim: int,
        base: tuple[int, int],
        stages: list[Stage],
        channels: int,
        num_classes: int,
        embedding_dim: int,
    ) -> None:
        super().__init__()
        self.latent_dim, widths = latent_dim, [stage.width for stage in stages]
        self.embed = _embedding(num_classes, embedding_dim, gain=1.0)
        inputs = latent_dim + embedding_dim if num_classes else latent_dim
        self.project = _initialised(nn.Linear(inputs, widths[0], bias=False))
        self.basis = nn.Parameter(torch.randn(widths[0], *base))
        self.stages = nn.ModuleList(nn.Sequential(*stage.blocks()) for stage in stages)
        self.transitions = nn.ModuleList(_transition(*pair) for pair in pairwise(widths))
        self.to_image = _initialised(Conv(widths[-1], channels, 1, bias=False))

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.embed is not None:
            z = torch.cat([z, self.embed(labels)], dim=1)
        scales = self.project(z)
        x = (per_channel(scales, scales) * self.basis.to(scales.dtype)).contiguous(memory_format=torch.channels_last)
        for level, stage in enumerate(self.stages):
            x = stage(bilinear_up(self.transitions[level - 1](x)) if level else x)
        return self.to_image(x)


class Discriminator(nn.Module):
    """Each channel's last map is matched against a learned one. Labels enter by projection."""

    takes_parts = True

    def __init__(
        self, base: tuple[int, int], stages: list[Stage], channels: int, num_classes: int, projection_dim: int
    ) -> None:
        super().__init__()
        self.from_image = _initialised(Conv(channels, stages[0].width, 1, bias=False))
        self.stages = nn.ModuleList(
            nn.Sequential(_transition(before.width, stage.width), *stage.blocks())
            for before, stage in pairwise([stages[0], *stages])
        )
        self.basis = Match(stages[-1].width, base)
        self.score = _initialised(nn.Linear(stages[-1].width, projection_dim if num_classes else 1, bias=False))
        self.embed = _embedding(num_classes, projection_dim, gain=projection_dim**-0.5)

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        x = self.from_image(x)
        for level, stage in enumerate(self.stages):
            x = stage(bilinear_down(x) if level else x)
        with without_autocast(x):
            scores = self.score(self.basis(x))
        return scores.squeeze(1) if self.embed is None else (scores * self.embed(labels)).sum(1)


class Block(nn.Module):
    """Widen, mix neighbours in groups, narrow again. `depth` counts the blocks of the whole net.

    Fixup initialisation stands in for normalisation: the block starts as the identity, with small inner weights.
    """

    def __init__(self, width: int, group_size: int, depth: int, expansion: int = 2) -> None:
        super().__init__()
        inner = expansion * width
        groups = inner // math.gcd(inner, group_size)
        gain = nn.init.calculate_gain("leaky_relu", SLOPE) * depth**-0.25
        self.expand = _initialised(Conv(width, inner, 1, slope=SLOPE), gain)
        self.mix = _initialised(Conv(inner, inner, 3, groups=groups, slope=SLOPE), gain)
        self.contract = _initialised(Conv(inner, width, 1, bias=False), 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.mix(self.expand(x))).add_(x)


class Match(nn.Module):
    """A depthwise convolution as large as its map. It has one position, so it is a weighted sum."""

    def __init__(self, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, *size) / math.prod(size) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (widen(x) * self.weight).sum((2, 3))


def _transition(inputs: int, outputs: int) -> nn.Module:
    return nn.Identity() if inputs == outputs else _initialised(Conv(inputs, outputs, 1, bias=False))


def _embedding(num_classes: int, dim: int, gain: float) -> nn.Embedding | None:
    """Initialised as a linear layer on a one-hot class would be."""
    if not num_classes:
        return None
    embedding = LabelEmbedding(num_classes, dim)
    nn.init.normal_(embedding.weight, std=gain / num_classes**0.5)
    return embedding


def _initialised(layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
