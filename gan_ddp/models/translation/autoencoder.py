"""The autoencoders of latent diffusion (Rombach et al., arXiv:2112.10752) and VQGAN (arXiv:2012.09841)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from gan_ddp.config.schema import PositiveCount, Section
from gan_ddp.errors import UserError
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.ops.convolution import widen, without_autocast
from gan_ddp.models.ops.layers import Conv
from gan_ddp.models.translation.autoencoder_layers import Design, decoder, encoder
from gan_ddp.models.translation.image_sizes import Resolution, checked_sides, crop_like, pad_to_multiple, round_up
from gan_ddp.models.translation.patchgan import PatchGAN

Multipliers = Annotated[Sequence[PositiveCount], Field(min_length=1)]  # Of `width`, one a level.
Terms = dict[str, Tensor]
_CODEBOOK_WEIGHT = 0.25


class Published(Section):
    """What diffusion pipelines know of a published VAE. The net applies none of it, and keeps it for its export."""

    scaling_factor: float | None = None
    shift_factor: float | None = None
    latents_mean: list[float] | None = None
    latents_std: list[float] | None = None
    force_upcast: bool = True
    sample_size: PositiveCount | list[PositiveCount] | None = None


def build_kl(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    multipliers: Multipliers = (1, 2, 4, 4),
    blocks: PositiveCount = 2,
    latent_channels: PositiveCount = 4,
    attention: bool = False,
    groups: PositiveCount | None = None,
    quant_conv: bool = True,
    post_quant_conv: bool = True,
    published: Published | None = None,
) -> Blueprint:
    """An autoencoder with Gaussian codes, and a PatchGAN of half its width."""
    sides = checked_sides("autoencoder_kl", resolution, num_classes, multiple=2 ** (len(multipliers) - 1))
    widths = [width * factor for factor in multipliers]
    if groups and any(each % groups for each in widths):
        raise UserError(f"'model.args.groups' is {groups}. Give a number that divides each of the widths {widths}.")
    design = Design(channels, widths, blocks, attention, latent_channels, groups, quant_conv, post_quant_conv)
    return Blueprint(
        lambda: KLAutoencoder(design, published),
        lambda: PatchGAN(min(sides), channels, max(width // 2, 1)),
    )


def build_vq(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 128,
    multipliers: Multipliers = (1, 1, 2, 2, 4),
    blocks: PositiveCount = 2,
    latent_channels: PositiveCount = 256,
    attention: bool = True,
    codes: PositiveCount = 1024,
    unit_codes: bool = False,
) -> Blueprint:
    """An autoencoder with a codebook, and a PatchGAN of half its width.

    `unit_codes` puts latents and codes on the unit sphere (arXiv:2110.04627). With few `latent_channels`, that keeps
    most codes in use from the start.
    """
    sides = checked_sides("vqgan", resolution, num_classes, multiple=2 ** (len(multipliers) - 1))
    widths = [width * factor for factor in multipliers]
    return Blueprint(
        lambda: VQAutoencoder(Design(channels, widths, blocks, attention, latent_channels), codes, unit_codes),
        lambda: PatchGAN(min(sides), channels, max(width // 2, 1)),
    )


class Autoencoder(nn.Module):
    """What the two kinds share. They differ in `_bottleneck`, between the encoder's output and the decoder's input."""

    scale = 1

    def __init__(self, design: Design, encoded: int) -> None:
        super().__init__()
        self.design, self.stride = design, 2 ** (len(design.widths) - 1)
        self.input_channels, self.latent_channels = design.channels, design.latent_channels
        self.encoder, self.decoder = encoder(design, encoded), decoder(design)
        self.last = Conv(design.widths[0], design.channels, 3)

    def forward(self, images: Tensor, noise: Tensor | None = None, with_terms: bool = False) -> Any:
        """The reconstruction or, `with_terms`, that and a dict of what the losses need."""
        latents, terms = self._bottleneck(self._encoded(images), noise)
        last_input = self.decoder(latents)
        outputs = crop_like(self.last(last_input), images)
        return (outputs, {**terms, "last_input": last_input.detach()}) if with_terms else outputs

    def code_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """The shape of one image's latents, and so of its `noise`."""
        rows, columns = (round_up(side, self.stride) // self.stride for side in (height, width))
        return self.latent_channels, rows, columns

    def last_weight_gradient(self, last_input: Tensor, image_gradient: Tensor) -> Tensor:
        """A loss's gradient for the last convolution's weight, from its gradient for the reconstruction."""
        below, right = (last_input.shape[axis] - image_gradient.shape[axis] for axis in (2, 3))
        gradient = widen(F.pad(image_gradient.detach(), (0, right, 0, below)))
        with without_autocast(gradient):
            return conv2d_weight(last_input.to(gradient.dtype), self.last.weight.shape, gradient, padding=1)

    def _encoded(self, images: Tensor) -> Tensor:
        return widen(self.encoder(pad_to_multiple(images, self.stride)))

    def _bottleneck(self, encoded: Tensor, noise: Tensor | None) -> tuple[Tensor, Terms]:
        raise NotImplementedError


class KLAutoencoder(Autoencoder):
    def __init__(self, design: Design, published: Published | None = None) -> None:
        super().__init__(design, 2 * design.latent_channels)
        self.published = published

    def encode(self, images: Tensor) -> Tensor:
        """The means, N x `latent_channels` x h x w."""
        return self._encoded(images)[:, : self.latent_channels]

    def decode(self, codes: Tensor) -> Tensor:
        return self.last(self.decoder(codes))

    def _bottleneck(self, encoded: Tensor, noise: Tensor | None) -> tuple[Tensor, Terms]:
        mean, log_variance = encoded.chunk(2, dim=1)
        log_variance = log_variance.clamp(-30, 20)
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=(1, 2, 3)).mean()
        return mean if noise is None else mean + (0.5 * log_variance).exp() * noise, {"kl": kl}


class VQAutoencoder(Autoencoder):
    def __init__(self, design: Design, codes: int, unit_codes: bool) -> None:
        super().__init__(design, design.latent_channels)
        self.codes, self.unit_codes = codes, unit_codes
        bound = 1 if unit_codes else 1 / codes
        self.codebook = nn.Parameter(torch.empty(codes, design.latent_channels).uniform_(-bound, bound))

    def encode(self, images: Tensor) -> Tensor:
        """The indices of the nearest codes, N x h x w."""
        return self._bottleneck(self._encoded(images), None)[1]["indices"]

    def decode(self, codes: Tensor) -> Tensor:
        return self.last(self.decoder(F.embedding(codes, self._in_code_space(self.codebook)).permute(0, 3, 1, 2)))

    def _bottleneck(self, encoded: Tensor, noise: Tensor | None) -> tuple[Tensor, Terms]:
        latents, codebook = self._in_code_space(encoded.permute(0, 2, 3, 1)), self._in_code_space(self.codebook)
        indices = _nearest(latents.detach(), codebook.detach())
        chosen = F.embedding(indices, codebook)
        moves_encoder, moves_codes = (latents - chosen.detach()).square(), (latents.detach() - chosen).square()
        commitment = moves_encoder.mean() + _CODEBOOK_WEIGHT * moves_codes.mean()
        straight_through = chosen.detach() + (latents - latents.detach())
        return straight_through.permute(0, 3, 1, 2), {"commitment": commitment, "indices": indices}

    def _in_code_space(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1) if self.unit_codes else vectors


def _nearest(latents: Tensor, codebook: Tensor) -> Tensor:
    """A latent's own square is the same for every code, and would only drown the differences between them."""
    with without_autocast(latents):
        return F.linear(latents, -2 * codebook, codebook.square().sum(dim=1)).argmin(dim=-1)
