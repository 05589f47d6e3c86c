"""SNGAN (Miyato et al., arXiv:1802.05957), with the projection discriminator (Miyato and Koyama, arXiv:1802.05637)."""

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.layers import tapered_widths
from gan_ddp.models.pyramid import pyramid
from gan_ddp.models.resnet import Discriminator, Generator, initialise, weighted_layers


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    latent_dim: PositiveCount = 128,
    taper_from: PositiveCount = 32,
) -> tuple[nn.Module, nn.Module]:
    """A ResNet with conditional batch norm in G, and spectral norm and projection in D.

    D has `width` channels and G twice as many.
    """
    sizes = pyramid("sngan", resolution)
    doubled = tapered_widths(sizes.nominal_side, 2 * width, taper_from)
    generator = Generator(latent_dim, doubled, channels, num_classes, sizes.base)
    widths = tapered_widths(sizes.nominal_side, width, taper_from)[::-1]
    # D pools down to twice the base, where it has two more blocks.
    discriminator = Discriminator(widths, len(widths) - 2, channels, num_classes, average=False)
    initialise(generator)
    initialise(discriminator)
    for layer in weighted_layers(discriminator):
        spectral_norm(layer)
    return generator, discriminator
