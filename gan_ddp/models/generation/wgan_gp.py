"""WGAN-GP's ResNet (Gulrajani et al., arXiv:1704.00028).

The penalty is on each sample's own gradient, so the critic has no batch norm.
"""

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.resnet import Discriminator, Generator, initialise
from gan_ddp.models.ops.layers import tapered_widths


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    latent_dim: PositiveCount = 128,
    taper_from: PositiveCount = 32,
) -> Blueprint:
    """A ResNet with batch norm in G, and a critic without normalisation."""
    sizes = pyramid("wgan_gp", resolution)
    widths = tapered_widths(sizes.nominal_side, width, taper_from)
    return Blueprint(
        lambda: Generator(latent_dim, widths, channels, num_classes, sizes.base),
        # The critic pools down to twice the base, where it has two more blocks.
        lambda: Discriminator(widths[::-1], len(widths) - 2, channels, num_classes, average=True),
        initialise,
    )
