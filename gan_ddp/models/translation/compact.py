"""Real-ESRGAN's small net, SRVGGNetCompact (arXiv:2107.10833). G's layers have the published names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import Count, PositiveCount
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.translation.esrgan import Scale, UNetDiscriminator
from gan_ddp.models.translation.image_sizes import Resolution, checked_sides

_FIRST_SLOPE = 0.25


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    scale: Scale = 4,
    blocks: Count = 16,
) -> Blueprint:
    """A plain stack of convolutions at the input's size, and a pixel shuffle.

    `resolution` is the target patch's. `blocks` counts the convolutions between the first and the last.
    """
    checked_sides("compact", resolution, num_classes, multiple=math.lcm(8, scale))
    return Blueprint(lambda: Compact(channels, width, blocks, scale), lambda: UNetDiscriminator(channels, width))


class Compact(nn.Module):
    stride = 1
    unlike_published = None

    def __init__(self, channels: int, width: int, blocks: int, scale: int) -> None:
        super().__init__()
        self.input_channels, self.scale, self.body = channels, scale, nn.Sequential()
        for inputs in [channels, *[width] * blocks]:
            self.body.extend([_conv(inputs, width, 1), nn.PReLU(width, _FIRST_SLOPE)])
        self.body.append(_conv(width, channels * scale**2, 0.01))

    def forward(self, images: Tensor) -> Tensor:
        detail = self.body((images + 1) / 2)  # The published weights work in [0, 1].
        repeated = F.interpolate(images, scale_factor=self.scale)
        return repeated.add(F.pixel_shuffle(detail, self.scale).to(images.dtype), alpha=2)


@torch.no_grad()
def _conv(inputs: int, outputs: int, share: float) -> nn.Conv2d:
    """Under PyTorch's own initialisation the image fades on its way through a stack that has no shortcuts."""
    conv = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.kaiming_uniform_(conv.weight, _FIRST_SLOPE).mul_(share)
    assert conv.bias is not None
    conv.bias.zero_()
    return conv
