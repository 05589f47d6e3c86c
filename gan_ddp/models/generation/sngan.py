"""SNGAN (Miyato et al., arXiv:1802.05957), with the projection discriminator (Miyato and Koyama, arXiv:1802.05637)."""

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.resnet import Discriminator, Generator, initialise, weighted_layers
from gan_ddp.models.ops.layers import tapered_widths


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    latent_dim: PositiveCount = 128,
    taper_from: PositiveCount = 32,
) -> Blueprint:
    """A ResNet with conditional batch norm in G, and spectral norm and projection in D.

    D has `width` channels and G twice as many.
    """
    sizes = pyramid("sngan", resolution)
    doubled = tapered_widths(sizes.nominal_side, 2 * width, taper_from)
    widths = tapered_widths(sizes.nominal_side, width, taper_from)[::-1]
    return Blueprint(
        lambda: Generator(latent_dim, doubled, channels, num_classes, sizes.base),
        # D pools down to twice the base, where it has two more blocks.
        lambda: Discriminator(widths, len(widths) - 2, channels, num_classes, average=False),
        _initialise,
    )


def _initialise(net: nn.Module) -> None:
    initialise(net)
    for layer in weighted_layers(net) if isinstance(net, Discriminator) else ():
        spectral_norm(layer)
