"""The encoder and the decoder that the KL and the VQ autoencoder share."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.layers import Conv
from gan_ddp.models.ops.resampling import upsample_then_conv
from gan_ddp.models.translation.patchgan import cancelled


class Design(NamedTuple):
    channels: int
    widths: list[int]  # One a level.
    blocks: int
    attention: bool  # After each block of the smallest level.
    latent_channels: int
    groups: int | None = None  # Of every norm. None: by its width.
    quant_conv: bool = True  # The 1x1 convolutions before and after the codes.
    post_quant_conv: bool = True


def encoder(design: Design, outputs: int) -> nn.Sequential:
    widths, groups = design.widths, design.groups
    layers: list[nn.Module] = [Conv(design.channels, widths[0], 3)]
    for level, (before, width) in enumerate(zip([widths[0], *widths], widths, strict=False)):
        is_smallest = level == len(widths) - 1
        layers += _level(before, width, design.blocks, design.attention and is_smallest, groups)
        layers += _middle(width, groups) if is_smallest else [Halving(width)]
    layers += [_group_norm(widths[-1], groups), nn.SiLU(), Conv(widths[-1], outputs, 3)]
    return nn.Sequential(*layers, Conv(outputs, outputs, 1) if design.quant_conv else nn.Identity())


def decoder(design: Design) -> nn.Sequential:
    """The encoder's mirror, with one more block a level, up to but without the last convolution."""
    inputs, widths, groups = design.latent_channels, design.widths, design.groups
    layers: list[nn.Module] = [Conv(inputs, inputs, 1) if design.post_quant_conv else nn.Identity()]
    layers += [Conv(inputs, widths[-1], 3), *_middle(widths[-1], groups)]
    for level, (before, width) in enumerate(zip([widths[-1], *widths[::-1]], widths[::-1], strict=False)):
        layers += [Doubling(before)] if level else []
        layers += _level(before, width, design.blocks + 1, design.attention and not level, groups)
    return nn.Sequential(*layers, _group_norm(widths[0], groups), nn.SiLU())


def _level(inputs: int, width: int, blocks: int, attention: bool, groups: int | None) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index in range(blocks):
        layers.append(Block(width if index else inputs, width, groups))
        layers += [Attention(width, groups)] if attention else []
    return layers


def _middle(width: int, groups: int | None) -> list[nn.Module]:
    return [Block(width, width, groups), Attention(width, groups), Block(width, width, groups)]


def _group_norm(width: int, groups: int | None) -> nn.GroupNorm:
    """By default 32 groups, or as many as leave each four channels. With one, it would erase the mean colour."""
    usual = max((count for count in range(1, min(32, width // 4) + 1) if width % count == 0), default=1)
    return nn.GroupNorm(groups or usual, width, eps=1e-6)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int | None) -> None:
        super().__init__()
        self.norm1, self.conv1 = _group_norm(inputs, groups), Conv(inputs, outputs, 3)
        self.norm2, self.conv2 = _group_norm(outputs, groups), Conv(outputs, outputs, 3)
        self.shortcut = nn.Identity() if inputs == outputs else Conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(hidden)))


class Attention(nn.Module):
    """One head over all the pixels. The paper's 1x1 convolutions are these matrix products."""

    def __init__(self, width: int, groups: int | None) -> None:
        super().__init__()
        self.norm = _group_norm(width, groups)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).permute(0, 2, 3, 1).flatten(1, 2)[:, None]
        keys = F.linear(pixels, self.key.weight, cancelled(self.key.bias))
        attended = self.output(F.scaled_dot_product_attention(self.query(pixels), keys, self.value(pixels)))
        return x + attended[:, 0].unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Halving(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, 2)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)


class Doubling(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return upsample_then_conv(x, self.weight, self.bias)
