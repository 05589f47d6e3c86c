"""pix2pix (Isola et al., arXiv:1611.07004). D is given the input and the image, concatenated."""

from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.layers import per_channel
from gan_ddp.models.translation.image_sizes import SMALLEST_SIDE, Resolution, checked_sides, crop_like, pad_to_multiple
from gan_ddp.models.translation.patchgan import MultiScalePatchGAN, Norm, PatchGAN, initialise

_MOST_LEVELS = 8


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    input_channels: PositiveCount | None = None,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5,
    scales: PositiveCount = 1,
    norm: Norm = "batch",
) -> Blueprint:
    """A U-Net and a PatchGAN, for paired images.

    In eval mode G has no dropout, and its batch norm uses running statistics. With `norm="instance"` G uses each
    image's own statistics in both modes, which is what the paper's batches of one amount to.
    """
    sides = checked_sides("pix2pix", resolution, num_classes, smallest=SMALLEST_SIDE * 2 ** (scales - 1))
    input_channels = input_channels or channels
    widths = [width * min(2**level, 8) for level in range(_depth(*sides))]
    judged = min(sides), input_channels + channels, width
    return Blueprint(
        lambda: UNet(input_channels, channels, widths, dropout, norm),
        lambda: PatchGAN(*judged) if scales == 1 else MultiScalePatchGAN(*judged, scales),
    )


def _depth(height: int, width: int) -> int:
    """As many halvings as fit, or up to two fewer to spare padding."""
    most = min(min(height, width).bit_length() - 1, _MOST_LEVELS)
    return next((depth for depth in (most, most - 1) if height % 2**depth == width % 2**depth == 0), most - 2)


class UNet(nn.Module):
    scale = 1

    def __init__(self, input_channels: int, channels: int, widths: list[int], dropout: float, norm: Norm) -> None:
        super().__init__()
        self.input_channels, self.stride = input_channels, 2 ** len(widths)
        innermost = len(widths) - 1
        self.down = nn.ModuleList(
            Down(outer, inner, norm if 0 < level < innermost else None)
            for level, (outer, inner) in enumerate(pairwise([input_channels, *widths]))
        )
        self.up = nn.ModuleList([Up(widths[-1], widths[-2], norm, dropout=0)])
        for inner, outer in pairwise(widths[-2::-1]):
            self.up.append(Up(2 * inner, outer, norm, dropout if inner == outer else 0))
        self.last = nn.ConvTranspose2d(2 * widths[0], channels, 4, 2, 1)
        initialise(self.modules())

    def forward(self, images: Tensor) -> Tensor:
        x, skips = pad_to_multiple(images, self.stride), []
        for down in self.down:
            skips.append(x := down(x))
        x = F.relu(skips.pop())
        for up in self.up:
            x = F.relu(torch.cat([skips.pop(), up(x)], dim=1), inplace=True)
        x = conv2d(x, self.last.weight, stride=2, padding=1, transposed=True)  # Its fast form takes no bias.
        assert self.last.bias is not None
        return (crop_like(x, images) + per_channel(self.last.bias, x)).tanh()


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm | None) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), _norm(norm, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(conv2d(x, self.conv.weight, stride=2, padding=1)), 0.2)


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm, dropout: float) -> None:
        super().__init__()
        self.conv, self.norm = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), _norm(norm, outputs)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.norm(conv2d(x, self.conv.weight, stride=2, padding=1, transposed=True)))


def _norm(kind: Norm | None, channels: int) -> nn.Module:
    if kind is None:
        return nn.Identity()
    return nn.BatchNorm2d(channels) if kind == "batch" else nn.InstanceNorm2d(channels, affine=True)
