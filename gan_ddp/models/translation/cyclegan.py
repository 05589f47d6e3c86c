"""CycleGAN (Zhu et al., arXiv:1703.10593). G and D each hold both directions."""

import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import PositiveCount
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.ops.convolution import conv2d
from gan_ddp.models.translation.image_sizes import Resolution, checked_sides, crop_like, pad_to_multiple
from gan_ddp.models.translation.patchgan import PatchGAN, Verdict, cancelled, initialise

_STRIDE = 4


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    input_channels: PositiveCount | None = None,
    blocks: PositiveCount = 9,
) -> Blueprint:
    """Two residual translators and two PatchGANs, for unpaired images."""
    side = min(checked_sides("cyclegan", resolution, num_classes))
    input_channels = input_channels or channels
    return Blueprint(
        lambda: Generator(input_channels, channels, width, blocks),
        lambda: Discriminator(side, input_channels, channels, width),
    )


class Generator(nn.Module):
    """Maps inputs to targets, or targets to inputs in `reverse`."""

    scale, stride = 1, _STRIDE

    def __init__(self, input_channels: int, channels: int, width: int, blocks: int) -> None:
        super().__init__()
        self.input_channels, self.output_channels = input_channels, channels
        self.to_targets = Translator(input_channels, channels, width, blocks)
        self.to_inputs = Translator(channels, input_channels, width, blocks)

    def forward(self, images: Tensor, reverse: bool = False) -> Tensor:
        return (self.to_inputs if reverse else self.to_targets)(images)


class Discriminator(nn.Module):
    """Judges targets, or inputs in `reverse`."""

    takes_parts = True

    def __init__(self, side: int, input_channels: int, channels: int, width: int) -> None:
        super().__init__()
        self.of_targets = PatchGAN(side, channels, width, "instance")
        self.of_inputs = PatchGAN(side, input_channels, width, "instance")

    def forward(self, x: Tensor, reverse: bool = False, parts: int = 1) -> Verdict:
        return (self.of_inputs if reverse else self.of_targets)(x)  # Instance norm keeps the parts apart by itself.


class Translator(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([Reflected(inputs, width, 7), Down(width, 2 * width), Down(2 * width, 4 * width)])
        self.blocks = nn.Sequential(*(Block(4 * width) for _ in range(blocks)))
        self.up = nn.ModuleList([Up(4 * width, 2 * width), Up(2 * width, width)])
        self.last = nn.Conv2d(width, outputs, 7)
        initialise(self.modules())

    def forward(self, images: Tensor) -> Tensor:
        x = pad_to_multiple(images, _STRIDE, least_multiples=2)  # A single pixel has no reflection.
        for layer in self.down:
            x = F.relu(layer(x))
        x = self.blocks(x)
        for layer in self.up:
            x = F.relu(layer(x))
        return crop_like(conv2d(_reflect(x, 3), self.last.weight, self.last.bias), images).tanh()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Reflected(width, width, 3), Reflected(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.relu(self.first(x)))


class Reflected(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, kernel), nn.InstanceNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = _reflect(x, self.conv.kernel_size[0] // 2)
        return self.norm(conv2d(x, self.conv.weight, cancelled(self.conv.bias)))


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, 2, 1), nn.InstanceNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(conv2d(x, self.conv.weight, cancelled(self.conv.bias), stride=2, padding=1))


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1), nn.InstanceNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.conv_transpose2d(x, self.conv.weight, cancelled(self.conv.bias), 2, 1, output_padding=1))


def _reflect(x: Tensor, margin: int) -> Tensor:
    return F.pad(x, [margin] * 4, mode="reflect")
