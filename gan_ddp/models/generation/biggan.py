"""BigGAN (Brock et al., arXiv:1809.11096), with self-attention (Zhang et al., arXiv:1805.08318)."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.resnet import Discriminator, UpBlock, image_head, weighted_layers
from gan_ddp.models.ops.labels import LabelEmbedding
from gan_ddp.models.ops.layers import Conv, first_map, per_channel

# Channels at 4x4, 8x8, ... in units of `width`. Larger images add blocks of one unit.
_MULTIPLIERS = {
    16: [4, 4, 4],
    32: [4, 4, 4, 4],
    64: [16, 16, 8, 4, 2],
    128: [16, 16, 8, 4, 2, 1],
    256: [16, 16, 8, 8, 4, 2, 1],
}
_D_MULTIPLIERS_AT_64 = [1, 2, 4, 8, 16]  # At every other size, the published D mirrors G.


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 64,
    chunk_dim: PositiveCount = 20,
    embedding_dim: PositiveCount = 128,
    attention: bool = True,
    mirrored: bool = False,
) -> Blueprint:
    """A spectrally normalised ResNet with self-attention, a shared embedding and hierarchical latents."""
    sizes = pyramid("biggan", resolution)
    levels = sizes.doublings + 1
    multipliers = _MULTIPLIERS[min(sizes.nominal_side, 256)]
    widths = [width * multiplier for multiplier in multipliers + [1] * (levels - len(multipliers))]
    # At half the resolution, and on at most 64x64 pixels.
    attention_level = max((at for at in range(1, levels - 1) if math.prod(sizes.size(at)) <= 64 * 64), default=1)

    halvings = levels - 2 if sizes.nominal_side <= 32 else levels - 1  # Down to twice the base, or to it.
    d_widths = [width * each for each in _D_MULTIPLIERS_AT_64] if levels == 5 and not mirrored else widths[::-1]

    def generator() -> nn.Module:
        net = Generator(chunk_dim, embedding_dim, widths, channels, num_classes, sizes.base)
        if attention:
            net.attention[attention_level - 1] = SelfAttention(widths[attention_level])
        return net

    def discriminator() -> nn.Module:
        net = Discriminator(d_widths, halvings, channels, num_classes, average=False)
        if attention:
            net.blocks.insert(levels - 1 - attention_level, SelfAttention(d_widths[-attention_level - 2]))
        return net

    return Blueprint(generator, discriminator, _initialise)


def _initialise(net: nn.Module) -> None:
    for layer in weighted_layers(net):
        nn.init.orthogonal_(layer.weight)
        if not isinstance(layer, nn.Embedding) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
        if not (isinstance(net, Generator) and layer is net.embed):
            spectral_norm(layer)


class Generator(nn.Module):
    """The latent is cut into chunks: one starts the image, and each block's norms get another, beside the class."""

    def __init__(
        self,
        chunk_dim: int,
        embedding_dim: int,
        widths: list[int],
        channels: int,
        num_classes: int,
        base: tuple[int, int] = (4, 4),
    ) -> None:
        super().__init__()
        self.chunk_dim, self.latent_dim, self.base = chunk_dim, chunk_dim * len(widths), base
        self.embed = LabelEmbedding(num_classes, embedding_dim) if num_classes else None
        condition_dim = chunk_dim + (embedding_dim if num_classes else 0)
        self.project = nn.Linear(chunk_dim, math.prod(base) * widths[0])
        self.blocks = nn.ModuleList(
            UpBlock(inputs, outputs, lambda width: ConditionalNorm(width, condition_dim))
            for inputs, outputs in pairwise(widths)
        )
        self.attention = nn.ModuleList(nn.Identity() for _ in self.blocks)
        self.to_image = image_head(widths[-1], channels)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        start, *conditions = z.split(self.chunk_dim, dim=1)
        if self.embed is not None:
            embedding = self.embed(labels)
            conditions = [torch.cat([chunk, embedding], dim=1) for chunk in conditions]
        x = first_map(self.project(start), self.base)
        for block, attend, condition in zip(self.blocks, self.attention, conditions, strict=True):
            x = attend(block(x, condition))
        return self.to_image(x)

    def truncated(self, z: Tensor, labels: Tensor | None, psi: float) -> Tensor:
        """Sample from the normal distribution cut to the central share `psi` of its mass.

        Each coordinate keeps its quantile, so a seed keeps its look. Beyond 1, `psi` stretches the latent.
        """
        return self(z * psi if abs(psi) >= 1 else 2**0.5 * torch.erfinv(psi * torch.erf(z / 2**0.5)), labels)


class ConditionalNorm(nn.Module):
    """Batch norm whose gain and bias are linear in a condition vector."""

    def __init__(self, width: int, condition_dim: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width, affine=False)
        self.gain = nn.Linear(condition_dim, width, bias=False)
        self.shift = nn.Linear(condition_dim, width, bias=False)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.norm(x)
        return torch.addcmul(per_channel(self.shift(condition), x), x, per_channel(1 + self.gain(condition), x))


class SelfAttention(nn.Module):
    """Every position attends to a pooled copy of the whole map. The layer starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        key_dim, value_dim = max(width // 8, 1), max(width // 2, 1)
        self.query = Conv(width, key_dim, 1, bias=False)
        self.key = Conv(width, key_dim, 1, bias=False)
        self.value = Conv(width, value_dim, 1, bias=False)
        self.output = Conv(value_dim, width, 1, bias=False)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        queries = self.query(x).flatten(2)
        keys, values = (F.max_pool2d(layer(x), 2).flatten(2) for layer in (self.key, self.value))
        # Written out, because the fused attention kernels have no second derivative.
        attended = (queries.mT @ keys).softmax(2) @ values.mT
        return x + self.gate * self.output(attended.mT.unflatten(2, x.shape[2:]))
