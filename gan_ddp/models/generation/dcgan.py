"""DCGAN (Radford et al., arXiv:1511.06434).

With labels, G gets a one-hot class beside its latent, and D a learned plane for the class beside the image's channels.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.labels import LabelEmbedding, TakesLabels
from gan_ddp.models.ops.layers import first_map

_PLANE_SIDE = 32
_CLASS_WEIGHT = 2.0  # With much more, G ignores its latent and makes one image a class.


def build(
    resolution: Resolution, channels: int, num_classes: int, width: PositiveCount = 64, latent_dim: PositiveCount = 100
) -> Blueprint:
    """Strided 4x4 convolutions with batch norm."""
    base, doublings = pyramid("dcgan", resolution)
    widths = level_widths(width, doublings)
    return Blueprint(
        lambda: Generator(latent_dim, widths[::-1], channels, num_classes, base),
        lambda: Discriminator(widths, channels, num_classes, base),
        lambda net: net.apply(initialise),
    )


def level_widths(width: int, doublings: int) -> list[int]:
    """From half the resolution down to the base."""
    return [width * min(2**level, 8) for level in range(doublings)]


class Generator(TakesLabels):
    def __init__(
        self, latent_dim: int, widths: list[int], channels: int, num_classes: int, base: tuple[int, int] = (4, 4)
    ) -> None:
        super().__init__()
        self.latent_dim, self.num_classes, self.base = latent_dim, num_classes, base
        # The usual 1x1-to-4x4 transposed convolution is this matrix product.
        self.project = nn.Linear(latent_dim + num_classes, math.prod(base) * widths[0], bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.convs = nn.ModuleList(Doubling(wide, narrow) for wide, narrow in pairwise([*widths, channels]))

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.num_classes:
            z = torch.cat([z, _CLASS_WEIGHT * self.shares(labels, self.num_classes).to(z.dtype)], dim=1)
        x = first_map(self.project(z), self.base)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = conv(F.relu(norm(x), inplace=True))
        return x.tanh()


class Doubling(nn.ConvTranspose2d):
    def __init__(self, wide: int, narrow: int) -> None:
        super().__init__(wide, narrow, 4, 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return conv2d(x, self.weight, stride=2, padding=1, transposed=True)


class Discriminator(nn.Module):
    takes_parts = True  # Real and fake pass the convolutions together, and batch norm apart.

    def __init__(self, widths: list[int], channels: int, num_classes: int, base: tuple[int, int] = (4, 4)) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, widths[0], 4, 2, 1, bias=False)
        self.blocks = nn.ModuleList(DownBlock(narrow, wide) for narrow, wide in pairwise(widths))
        # The usual 4x4-to-1x1 convolution is this matrix product.
        self.score = nn.Linear(math.prod(base) * widths[-1], 1, bias=False)
        self.planes = LabelEmbedding(num_classes, _PLANE_SIDE**2) if num_classes else None
        # Apart from the stem, so that its weights carry over when fine-tuning adds or drops labels.
        self.plane_stem = nn.Conv2d(1, widths[0], 4, 2, 1, bias=False) if num_classes else None

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        weight: Tensor = self.stem.weight
        if self.planes is not None and self.plane_stem is not None:
            plane = self.planes(labels).view(-1, 1, _PLANE_SIDE, _PLANE_SIDE)
            x = torch.cat([x, F.interpolate(plane, x.shape[2:])], dim=1)
            weight = torch.cat([weight, self.plane_stem.weight], dim=1)
        x = conv2d(x, weight, stride=2, padding=1, slope=0.2)
        for block in self.blocks:
            x = block(x, parts)
        return self.score(x.permute(0, 2, 3, 1).flatten(1)).squeeze(1)


class DownBlock(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide)

    def forward(self, x: Tensor, parts: int) -> Tensor:
        x = conv2d(x, self.conv.weight, stride=2, padding=1)
        x = self.norm(x) if parts == 1 else torch.cat([self.norm(part) for part in x.chunk(parts)])
        return F.leaky_relu(x, 0.2, inplace=True)


def initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
        nn.init.normal_(layer.weight, 0.0, 0.02)
    elif isinstance(layer, nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1.0, 0.02)
