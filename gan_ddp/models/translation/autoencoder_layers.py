"""The encoder and the decoder that the KL and the VQ autoencoder share."""

import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.ops.layers import Conv
from gan_ddp.models.ops.resampling import upsample_then_conv
from gan_ddp.models.translation.patchgan import cancelled


def encoder(channels: int, widths: list[int], blocks: int, attention: bool, outputs: int) -> nn.Sequential:
    """`widths` has one entry a level. With `attention`, each block of the smallest level is followed by it."""
    layers: list[nn.Module] = [Conv(channels, widths[0], 3)]
    for level, (before, width) in enumerate(zip([widths[0], *widths], widths, strict=False)):
        is_smallest = level == len(widths) - 1
        layers += _level(before, width, blocks, attention and is_smallest)
        layers += _middle(width) if is_smallest else [Halving(width)]
    return nn.Sequential(
        *layers, _group_norm(widths[-1]), nn.SiLU(), Conv(widths[-1], outputs, 3), Conv(outputs, outputs, 1)
    )


def decoder(inputs: int, widths: list[int], blocks: int, attention: bool) -> nn.Sequential:
    """The encoder's mirror, with one more block a level, up to but without the last convolution."""
    layers = [Conv(inputs, inputs, 1), Conv(inputs, widths[-1], 3), *_middle(widths[-1])]
    for level, (before, width) in enumerate(zip([widths[-1], *widths[::-1]], widths[::-1], strict=False)):
        layers += [Doubling(before)] if level else []
        layers += _level(before, width, blocks + 1, attention and not level)
    return nn.Sequential(*layers, _group_norm(widths[0]), nn.SiLU())


def _level(inputs: int, width: int, blocks: int, attention: bool) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index in range(blocks):
        layers.append(Block(width if index else inputs, width))
        layers += [Attention(width)] if attention else []
    return layers


def _middle(width: int) -> list[nn.Module]:
    return [Block(width, width), Attention(width), Block(width, width)]


def _group_norm(width: int) -> nn.GroupNorm:
    """32 groups, or as many as leave each four channels. With one, the norm would erase the image's mean colour."""
    groups = max((count for count in range(1, min(32, width // 4) + 1) if width % count == 0), default=1)
    return nn.GroupNorm(groups, width, eps=1e-6)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _group_norm(inputs), Conv(inputs, outputs, 3)
        self.norm2, self.conv2 = _group_norm(outputs), Conv(outputs, outputs, 3)
        self.shortcut = nn.Identity() if inputs == outputs else Conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(hidden)))


class Attention(nn.Module):
    """One head over all the pixels. The paper's 1x1 convolutions are these matrix products."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _group_norm(width)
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
