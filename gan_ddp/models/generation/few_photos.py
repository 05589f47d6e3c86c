"""FastGAN's light generator (Liu et al., arXiv:2101.04775) against Projected GAN's heads (Sauer et al., 2111.01007)."""

from itertools import pairwise
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.config.schema import Count, PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.projected import Discriminator
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.resnet import UpConv
from gan_ddp.models.ops.labels import LabelEmbedding
from gan_ddp.models.ops.layers import Conv, first_map

_GATE_REACH = 4  # A map is gated by the one this many doublings before it.
_FEWEST_CHANNELS = 4


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    latent_dim: PositiveCount = 256,
    backbone: Literal["resnet18", "dinov2"] = "resnet18",
    backbone_weights: str | None = None,
    backbone_side: Count = 224,
    pixel_head: bool = True,
) -> Blueprint:
    """G has `width` channels at 128x128, and D's narrowest layers half as many."""
    shape = pyramid("few_photos", resolution)
    shares = [16, 8, 4, 2, *(2 / 2**level for level in range(shape.doublings))][: shape.doublings + 1]
    widths = [max(int(width * share), _FEWEST_CHANNELS) for share in shares]
    narrowest, halvings = max(width // 2, _FEWEST_CHANNELS), shape.doublings if pixel_head else 0
    return Blueprint(
        lambda: Generator(latent_dim, widths, shape.base, channels, num_classes),
        lambda: Discriminator(backbone, backbone_weights, backbone_side, narrowest, channels, num_classes, halvings),
    )


class Generator(nn.Module):
    """`widths` has one entry a size, from `base` up."""

    def __init__(
        self, latent_dim: int, widths: list[int], base: tuple[int, int], channels: int, num_classes: int
    ) -> None:
        super().__init__()
        self.latent_dim, self.base = latent_dim, base
        self.embed = LabelEmbedding(num_classes, latent_dim) if num_classes else None
        # The usual transposed convolution from 1x1 is this matrix product.
        self.project = nn.Linear(latent_dim, base[0] * base[1] * 2 * widths[0], bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(2 * width) for width in widths)
        self.convs = nn.ModuleList(UpConv(wide, 2 * narrow, 3, bias=False) for wide, narrow in pairwise(widths))
        self.gates = nn.ModuleList(Gate(*pair) for pair in zip(widths, widths[_GATE_REACH:], strict=False))
        self.to_image = spectral_norm(Conv(widths[-1], channels, 3))

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.embed is not None:
            z = z + self.embed(labels)
        z = z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt()
        x = first_map(self.project(z), self.base)
        maps = [_gated_linear(self.norms[0](x))]
        for level, conv in enumerate(self.convs, 1):
            x = _gated_linear(self.norms[level](conv(maps[-1])))
            if (earlier := level - _GATE_REACH) >= 0:
                x = x * self.gates[earlier](maps[earlier])
            maps.append(x)
        return self.to_image(maps[-1])


class Gate(nn.Module):
    """From a small map, one gain for each channel of a large one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.squeeze = spectral_norm(nn.Linear(4 * 4 * inputs, outputs, bias=False))
        self.excite = spectral_norm(nn.Linear(outputs, outputs, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        pooled = F.adaptive_avg_pool2d(x, 4).flatten(1)
        return self.excite(F.silu(self.squeeze(pooled))).sigmoid()[:, :, None, None]


def _gated_linear(x: Tensor) -> Tensor:
    """A GLU over the channels, which stay last in memory."""
    return F.glu(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
