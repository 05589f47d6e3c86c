"""WGAN-GP's ResNet (Gulrajani et al., arXiv:1704.00028).

The penalty is on each sample's own gradient, so the critic has no batch norm.
"""

from torch import nn

from gan_ddp.config.schema import PositiveCount
from gan_ddp.models.layers import tapered_widths
from gan_ddp.models.resnet import Discriminator, Generator, initialise


def build(
    resolution: int,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    latent_dim: PositiveCount = 128,
    taper_from: PositiveCount = 32,
) -> tuple[nn.Module, nn.Module]:
    """A ResNet with batch norm in G, and a critic without normalisation."""
    widths = tapered_widths(resolution, width, taper_from)
    generator = Generator(latent_dim, widths, channels, num_classes)
    # The critic pools down to 8x8, where it has two more blocks.
    critic = Discriminator(widths[::-1], len(widths) - 2, channels, num_classes, average=True)
    initialise(generator)
    initialise(critic)
    return generator, critic
