"""A small DCGAN whose D also guesses each fake's latent (Chen et al., arXiv:1606.03657), and each image's thumbnail.

One narrow layer of D serves the score and the guesses, so D must describe an image and cannot just recognise it.
The task `generate` adds their errors to the losses.
"""

import math
from itertools import pairwise
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation import dcgan
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.ops.convolution import conv2d, widen
from gan_ddp.models.ops.labels import LabelEmbedding

_GROUPS = 8
_REACH = 1.1  # A plain tanh never reaches black or white, and D would tell fakes by their backgrounds.


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 32,
    latent_dim: PositiveCount = 10,
    hidden: PositiveCount = 128,
) -> Blueprint:
    """D has half of G's channels, as a step passes through it three times and through G once."""
    base, doublings = pyramid("infogan", resolution)
    widths = dcgan.level_widths(width, doublings)
    halves = [math.ceil(each / 2) for each in widths]
    return Blueprint(
        lambda: Generator(latent_dim, hidden, widths[::-1], channels, num_classes, base),
        lambda: Discriminator(latent_dim, hidden, halves, channels, num_classes, base),
        lambda net: (net.body if isinstance(net, Generator) else net).apply(dcgan.initialise),
    )


class Generator(nn.Module):
    """DCGAN's, behind two hidden layers."""

    def __init__(
        self, latent_dim: int, hidden: int, widths: list[int], channels: int, num_classes: int, base: tuple[int, int]
    ) -> None:
        super().__init__()
        self.latent_dim = latent_dim
        self.mapping = nn.Sequential(nn.Linear(latent_dim, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.body = dcgan.Generator(hidden, widths, channels, num_classes, base)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        return _REACH * self.body(self.mapping(z), labels)


class Discriminator(nn.Module):
    takes_parts = makes_guesses = True

    def __init__(
        self, latent_dim: int, hidden: int, widths: list[int], channels: int, num_classes: int, base: tuple[int, int]
    ) -> None:
        super().__init__()
        self.thumbnail_shape = (channels, 2 * base[0], 2 * base[1])
        self.output_sizes = [1, latent_dim, math.prod(self.thumbnail_shape)]
        # Without this bias, the norms would hide an image's contrast from D, and G's colours would fade.
        self.stem = nn.Conv2d(channels, widths[0], 4, 2, 1)
        nn.init.zeros_(cast(Tensor, self.stem.bias))
        self.blocks = nn.ModuleList(DownBlock(narrow, wide) for narrow, wide in pairwise(widths))
        self.describe = nn.Linear(math.prod(base) * widths[-1], hidden)
        # One layer for all three, so that DDP finds no unused weights when only the score is asked for.
        self.outputs = nn.Linear(hidden, sum(self.output_sizes))
        self.embed = LabelEmbedding(num_classes, hidden) if num_classes else None
        if self.embed is not None:
            nn.init.normal_(self.embed.weight, std=0.02)

    def forward(
        self, x: Tensor, labels: Tensor | None = None, parts: int = 1, guess: bool = False
    ) -> Tensor | dict[str, Tensor | dict[str, Tensor]]:
        x = conv2d(x, self.stem.weight, self.stem.bias, stride=2, padding=1, slope=0.2)
        for block in self.blocks:
            x = block(x)
        description = F.leaky_relu(self.describe(x.permute(0, 2, 3, 1).flatten(1)), 0.2)
        logits, latent, thumbnail = widen(self.outputs(description)).split(self.output_sizes, 1)
        logits = logits.squeeze(1)
        if self.embed is not None:
            logits = logits + (description * self.embed(labels)).sum(1)
        if not guess:
            return logits
        return {
            "logits": logits,
            "guesses": {"latent": latent, "thumbnail": thumbnail.unflatten(1, self.thumbnail_shape)},
        }


class DownBlock(nn.Module):
    """Group norm, as a guess about one image must not depend on the others."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.GroupNorm(math.gcd(wide, _GROUPS), wide)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(conv2d(x, self.conv.weight, stride=2, padding=1)), 0.2)
