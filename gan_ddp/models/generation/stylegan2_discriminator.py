"""The discriminator of StyleGAN2 and StyleGAN3."""

import math
from collections.abc import Collection
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import Count, Positive, PositiveCount, Section
from gan_ddp.models.generation.pyramid import Pyramid
from gan_ddp.models.generation.stylegan2_layers import Dense, EqualisedConv
from gan_ddp.models.ops.convolution import compute_dtype, widen
from gan_ddp.models.ops.labels import LabelEmbedding
from gan_ddp.models.ops.layers import one_for_each
from gan_ddp.models.ops.resampling import bilinear_down


class Variant(Section):
    """`model.args.discriminator`: the ways in which other trainers' Ds differ from ours."""

    widths: list[PositiveCount] | None = None
    clamp: Positive | None = None
    skips: bool = False  # Each size also sees the image.
    deviation_channels: Count = 1
    strided_groups: bool = False
    projection_dim: PositiveCount | None = None
    unit_classes: bool = True  # Otherwise each class's vector has a length of its own.


class Discriminator(nn.Module):
    """`widths` has one entry a size, the smallest first. Labels enter by projection."""

    takes_parts = True

    def __init__(
        self,
        sizes: Pyramid,
        widths: list[int],
        channels: int,
        num_classes: int,
        group_size: int,
        residual: bool,
        variant: Variant,
    ) -> None:
        super().__init__()
        self.group_size, self.variant, clamp = group_size, variant, variant.clamp
        self.needs_parts = variant.strided_groups
        widths = one_for_each(variant.widths or widths, sizes.doublings + 1, "discriminator.widths")[::-1]
        width, projection_dim = widths[-1], variant.projection_dim or widths[-1]
        self.from_image = EqualisedConv(channels, widths[0], 1, clamp=clamp)
        self.blocks = nn.Sequential(*(DownBlock(*pair, residual, clamp) for pair in pairwise(widths)))
        self.skips = nn.ModuleList()
        if variant.skips:
            self.skips.extend(EqualisedConv(channels, each, 1, clamp=clamp) for each in widths[1:-1])
            self.skips.append(EqualisedConv(channels, width, 1))
        self.conv = EqualisedConv(width + variant.deviation_channels, width, 3, clamp=clamp)
        self.dense = Dense(math.prod(sizes.base) * width, width, activate=True)
        self.score = Dense(width, projection_dim if num_classes else 1)
        self.embed = LabelEmbedding(num_classes, projection_dim) if num_classes else None

    def split_dependence(self, batch_size: int, micro_sizes: Collection[int]) -> str | None:
        whole = _group_size(self.group_size, batch_size)
        groups = sorted({_group_size(self.group_size, size) for size in micro_sizes})
        if groups == [whole] or not self.variant.deviation_channels:
            return None
        return f"D's deviation groups, which hold {' or '.join(map(str, groups))} samples and not {whole}"

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int | None = None) -> Tensor:
        """The trainer gives `parts`, and always gets groups of neighbours: only those are alike on any ranks."""
        images, x = x, self.from_image(x)
        for level, block in enumerate(self.blocks):
            x = block(x)
            if self.skips:
                x = x + self.skips[level](images := bilinear_down(images))
        if count := self.variant.deviation_channels:
            x = append_deviation(x, self.group_size, parts or 1, count, self.variant.strided_groups and not parts)
        scores = self.score(self.dense(self.conv(x).flatten(1)))
        if self.embed is None:
            return scores.squeeze(1)
        classes = self.embed(labels)
        classes = F.normalize(classes) if self.variant.unit_classes else classes / classes.shape[1] ** 0.5
        return (scores * classes).sum(1)


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, residual: bool, clamp: float | None) -> None:
        super().__init__()
        gain = 0.5**0.5 if residual else 1.0  # The sum of two paths keeps the variance of one.
        self.conv1 = EqualisedConv(inputs, inputs, 3, clamp=clamp)
        self.conv2 = EqualisedConv(inputs, outputs, 3, halve=True, gain=gain, clamp=clamp)
        self.shortcut = EqualisedConv(inputs, outputs, 1, activate=False, gain=gain) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return y if self.shortcut is None else y + self.shortcut(bilinear_down(x))


def append_deviation(x: Tensor, group_size: int, parts: int, channels: int = 1, strided: bool = False) -> Tensor:
    """Add channels that tell each sample how much its group in the batch varies.

    The group is the largest, up to `group_size`, that divides a part. It is of neighbours, so that none spans two
    parts, or if `strided` of samples spread evenly over the batch.
    """
    part, left_over = divmod(x.shape[0], parts)
    if left_over:
        raise ValueError(f"A batch of {x.shape[0]} does not have {parts} equal parts.")
    size = _group_size(group_size, part)
    members, shape = (0, (size, -1)) if strided else (1, (-1, size))
    groups = widen(x).unflatten(1, (channels, -1)).unflatten(0, shape)
    variance = (groups - groups.mean(members, keepdim=True)).square().mean(members, keepdim=True)
    deviation = (variance + 1e-8).sqrt().mean((3, 4, 5))[..., None, None].to(compute_dtype(x))
    return torch.cat([x, deviation.expand(*groups.shape[:3], *x.shape[2:]).flatten(0, 1)], dim=1)


def _group_size(most: int, samples: int) -> int:
    return max(size for size in range(1, min(most, samples) + 1) if samples % size == 0)
