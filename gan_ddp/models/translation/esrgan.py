"""ESRGAN (Wang et al., arXiv:1809.00219) and Real-ESRGAN (arXiv:2107.10833). G's layers have the published names."""

import math
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.config.schema import PositiveCount
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.layers import Conv
from gan_ddp.models.ops.resampling import blur, upsample_then_conv
from gan_ddp.models.translation.image_sizes import Resolution, checked_sides, crop_like, mirror_to, round_up
from gan_ddp.models.translation.patchgan import NormalisedConv

Scale = Literal[1, 2, 3, 4, 8]
_SLOPE = 0.2
_RESIDUAL_SHARE = 0.2
_PUBLISHED_GROWTH = 32


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    scale: Scale = 4,
    blocks: PositiveCount = 23,
    discriminator: Literal["vgg", "unet"] = "vgg",
    add_bicubic: bool = False,
    unshuffle: bool = True,
    growth: PositiveCount | None = None,
    unit_range: bool = False,
) -> Blueprint:
    """Residual dense blocks that restore or enlarge an image.

    `resolution` is the target patch's. With `add_bicubic`, G learns only what a bicubic enlargement lacks, which suits
    short runs. At x2 and x1, `unshuffle` runs the blocks at a quarter of the target's size. `growth` is half of `width`
    by default. With `unit_range`, D works in [0, 1], as published ones do.
    """
    growth, is_unet = growth or max(width // 2, 1), discriminator == "unet"
    sides = checked_sides("esrgan", resolution, num_classes, multiple=math.lcm(8, scale) if is_unet else scale)
    return Blueprint(
        lambda: RRDBNet(channels, width, growth, blocks, scale, unshuffle and scale <= 2, add_bicubic),
        lambda: (
            UNetDiscriminator(channels, width, unit_range)
            if is_unet
            else VGGDiscriminator(sides, channels, width, unit_range)
        ),
    )


class RRDBNet(nn.Module):
    pads_itself = True

    def __init__(
        self, channels: int, width: int, growth: int, blocks: int, scale: int, unshuffle: bool, add_bicubic: bool
    ) -> None:
        super().__init__()
        self.input_channels, self.scale, self.stride = channels, scale, 4 // scale if unshuffle else 1
        self.add_bicubic, self._growth = add_bicubic, growth
        self.conv_first = Conv(channels * self.stride**2, width, 3)
        self.body = nn.Sequential(*(ResidualInResidual(width, growth) for _ in range(blocks)))
        self.conv_body = Conv(width, width, 3)
        factors = [3] if scale == 3 else [2] * int(math.log2(scale * self.stride))
        self.conv_up1, self.conv_up2, self.conv_up3 = (
            Enlarging(width, factors[index]) if index < len(factors) else nn.Identity() for index in range(3)
        )
        self.conv_hr = Conv(width, width, 3, slope=_SLOPE)
        self.conv_last = Conv(width, channels, 3)
        if add_bicubic:
            _start_small(self.conv_last, 0.01)

    @property
    def unlike_published(self) -> str | None:
        """What sets it apart from the net that others build for weights of these names."""
        if self.add_bicubic:
            return "it has model.args.add_bicubic, which spandrel's ESRGAN lacks"
        if self._growth != _PUBLISHED_GROWTH:
            return f"its model.args.growth is {self._growth}, and spandrel's ESRGAN always has {_PUBLISHED_GROWTH}"
        return "spandrel takes an ESRGAN for x3 to be one for x2" if self.scale == 3 else None

    def forward(self, images: Tensor) -> Tensor:
        x = (images + 1) / 2  # The published weights work in [0, 1].
        if self.stride > 1:  # spandrel pads to a multiple of 4 for either factor.
            x = F.pixel_unshuffle(mirror_to(x, [round_up(side, 4) for side in x.shape[2:]]), self.stride)
        x = self.conv_first(x)
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2, self.conv_up3, self.conv_hr, self.conv_last):
            x = layer(x)
        x = 2 * crop_like(x, images, self.scale).to(images.dtype)
        return x + F.interpolate(images, scale_factor=self.scale, mode="bicubic") if self.add_bicubic else x - 1


class ResidualInResidual(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (DenseBlock(width, growth) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.rdb3(self.rdb2(self.rdb1(x))), alpha=_RESIDUAL_SHARE)


class DenseBlock(nn.Module):
    """Five convolutions, each of which reads the input and every earlier output."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        # Stock layers: G is under no penalty, and at these sizes they are faster than the zoo's.
        growing = [nn.Conv2d(width + index * growth, growth, 3, padding=1) for index in range(4)]
        self.conv1, self.conv2, self.conv3, self.conv4 = growing
        self.conv5 = nn.Conv2d(width + 4 * growth, width, 3, padding=1)
        for conv in (*growing, self.conv5):
            _start_small(conv, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        features = _grow_twice(_grow_twice(x, self.conv1, self.conv2), self.conv3, self.conv4)
        return x.add(self.conv5(features), alpha=_RESIDUAL_SHARE)


def _grow_twice(x: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """`x` and the outputs of two dense layers. Both read `x` in one convolution, where they are wide enough to gain."""
    if first.out_channels < 16 or torch.compiler.is_exporting():
        for conv in (first, second):
            x = torch.cat([x, F.leaky_relu(conv(x), _SLOPE, inplace=True)], dim=1)
        return x
    assert first.bias is not None and second.bias is not None
    for_x, for_first = second.weight.split([first.in_channels, first.out_channels], dim=1)
    both = F.conv2d(x, torch.cat([first.weight, for_x]), torch.cat([first.bias, second.bias]), padding=1)
    one, two = both.chunk(2, dim=1)
    one = F.leaky_relu(one, _SLOPE)
    two = F.leaky_relu(F.conv2d(one, for_first, padding=1).add_(two), _SLOPE, inplace=True)
    return torch.cat([x, one, two], dim=1)


class Enlarging(nn.Conv2d):
    """Nearest-neighbour enlargement, a 3x3 convolution and a leaky ReLU."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__(width, width, 3, padding=1)
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        if self.factor == 2:
            return F.leaky_relu(upsample_then_conv(x, self.weight, self.bias), _SLOPE, inplace=True)
        return conv2d(F.interpolate(x, scale_factor=self.factor), self.weight, self.bias, padding=1, slope=_SLOPE)


class VGGDiscriminator(nn.Module):
    """One logit an image. It halves five times, or for as long as that leaves batch norm 2x2 pixels."""

    takes_parts = True  # Real and fake pass the convolutions together, and batch norm apart.

    def __init__(self, sides: tuple[int, int], channels: int, width: int, unit_range: bool = False) -> None:
        super().__init__()
        self.unit_range = unit_range
        halvings = min(min(sides).bit_length() - 2, 5)
        widths = [width * min(2**level, 8) for level in range(halvings)]
        self.stem = Conv(channels, width, 3, slope=_SLOPE)
        self.blocks = nn.ModuleList([NormalisedConv(width, width, 4, 2)])
        for narrow, wide in pairwise(widths):
            self.blocks.extend([NormalisedConv(narrow, wide, 3, 1), NormalisedConv(wide, wide, 4, 2)])
        self.hidden = nn.Linear(widths[-1] * (sides[0] >> halvings) * (sides[1] >> halvings), 100)
        self.score = nn.Linear(100, 1)

    def forward(self, x: Tensor, parts: int = 1) -> Tensor:
        x = self.stem((x + 1) / 2 if self.unit_range else x)
        for block in self.blocks:
            x = block(x, parts)
        return self.score(F.leaky_relu(self.hidden(x.permute(0, 2, 3, 1).flatten(1)), _SLOPE)).squeeze(1)


class UNetDiscriminator(nn.Module):
    """One logit a pixel, under spectral norm."""

    takes_parts = True

    def __init__(self, channels: int, width: int, unit_range: bool = False) -> None:
        super().__init__()
        self.unit_range = unit_range
        levels = list(pairwise(width * 2**level for level in range(4)))
        self.stem = Conv(channels, width, 3, slope=_SLOPE)
        self.down = nn.ModuleList(spectral_norm(nn.Conv2d(*level, 4, 2, 1, bias=False)) for level in levels)
        self.up = nn.ModuleList(_spectral_conv(wide, narrow) for narrow, wide in reversed(levels))
        self.head = nn.Sequential(_spectral_conv(width, width), _spectral_conv(width, width), Conv(width, 1, 3))

    def forward(self, x: Tensor, parts: int = 1) -> Tensor:
        x, skips = self.stem((x + 1) / 2 if self.unit_range else x), []
        for down in self.down:
            skips.append(x)
            x = conv2d(x, down.weight, stride=2, padding=1, slope=_SLOPE)  # type: ignore[arg-type]
        for up in self.up:
            x = F.leaky_relu(_bilinear_then_conv(x, up.weight), _SLOPE, inplace=True) + skips.pop()  # type: ignore[arg-type]
        return self.head(x)


def _bilinear_then_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Bilinear doubling and then a 3x3 convolution, as a transposed one and then the filter: a quarter of the work.

    That form sees the edge repeated where the convolution would see zeros, so the edge's share is taken off again.
    """
    padded = F.pad(x, [1] * 4, mode="replicate")
    y = blur(conv2d(padded, weight.flip(2, 3).transpose(0, 1), stride=2, padding=1, transposed=True), 0, gain=4)
    for axis in (2, 3):
        ends = torch.arange(2, device=x.device)
        edges = x.index_select(axis, ends * (x.shape[axis] - 1))
        edges = F.interpolate(edges, scale_factor=(1, 2) if axis == 2 else (2, 1), mode="bilinear")
        # The corners count with the rows.
        edges = F.pad(edges, (1, 1, 0, 0), mode="replicate") if axis == 2 else F.pad(edges, (0, 0, 1, 1))
        shares = [conv2d(edges.narrow(axis, end, 1), weight.narrow(axis, 2 * end, 1)) for end in (0, 1)]
        y.index_add_(axis, ends * (y.shape[axis] - 1), torch.cat(shares, axis), alpha=-1)
    return y


def _spectral_conv(inputs: int, outputs: int) -> nn.Module:
    return spectral_norm(Conv(inputs, outputs, 3, bias=False, slope=_SLOPE))


@torch.no_grad()
def _start_small(conv: nn.Conv2d, share: float) -> None:
    nn.init.kaiming_normal_(conv.weight).mul_(share)
    if conv.bias is not None:
        conv.bias.zero_()
