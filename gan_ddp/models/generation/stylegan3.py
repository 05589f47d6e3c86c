"""StyleGAN3 (Karras et al., arXiv:2106.12423): no layer aliases, so details move with the shapes that they lie on."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from gan_ddp.config.schema import Positive, PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import pyramid
from gan_ddp.models.generation.stylegan2_discriminator import Discriminator, Variant
from gan_ddp.models.generation.stylegan2_layers import GAIN, Dense, Mapping, ToImage, demodulation, unit_mean_square
from gan_ddp.models.generation.stylegan3_filters import CRITICAL_LAYERS, Band, FilteredLeakyReLU, plan_bands
from gan_ddp.models.ops.convolution import compute_dtype, conv2d, widen, without_autocast
from gan_ddp.models.ops.layers import one_for_each, per_channel, tapered_widths

MEAN_STYLE_DECAY = 0.998
MAGNITUDE_HALF_LIFE = 20_000  # Images.
OUTPUT_SCALE = 0.25
_CLAMPED = Variant(clamp=256)


def _builder(name: str, rotates: bool, summary: str) -> Callable[..., Blueprint]:
    def build(
        resolution: Resolution,
        channels: int,
        num_classes: int,
        width: PositiveCount = 512,
        latent_dim: PositiveCount | None = None,
        mapping_layers: PositiveCount = 2,
        layers: Annotated[int, Field(strict=True, gt=CRITICAL_LAYERS)] = 14,
        deviation_group: PositiveCount = 4,
        residual: bool = True,
        taper_from: PositiveCount | None = None,
        widths: list[PositiveCount] | None = None,
        style_dim: PositiveCount | None = None,
        kernel: PositiveCount = 1 if rotates else 3,
        clamp: Positive | None = 256,
        discriminator: Variant = _CLAMPED,
    ) -> Blueprint:
        sizes = pyramid(name, resolution)
        bands = plan_bands(sizes, layers)
        taper_from = taper_from or (32 if sizes.nominal_side == 256 else 64)  # As in the paper.
        widths = one_for_each(widths or layer_widths(bands, width * (1 + rotates), taper_from), layers, "widths")
        d_widths = tapered_widths(sizes.nominal_side, width, taper_from)
        latent_dim = latent_dim or max(width, 64)
        mapping = latent_dim, style_dim or latent_dim, mapping_layers, num_classes
        return Blueprint(
            lambda: Generator(TrackedMapping(*mapping), bands, widths, channels, kernel, rotates, clamp),
            lambda: Discriminator(sizes, d_widths, channels, num_classes, deviation_group, residual, discriminator),
        )

    build.__doc__ = summary
    return build


build_t = _builder("stylegan3_t", False, "Fourier features and filtered activations: equivariant to translation.")
build_r = _builder("stylegan3_r", True, "Also to rotation, by radial filters and twice as many channels of 1x1.")


def layer_widths(bands: list[Band], width: int, taper_from: int) -> list[int]:
    """`width`, until a layer holds the frequencies of a map of side `taper_from`; then fewer in proportion."""
    return [max(round(min(width * taper_from / 2 / band.cutoff, width)), 1) for band in bands[:-1]]


class TrackedMapping(Mapping):
    """It holds one mean style for all classes."""

    w_avg: Tensor

    def __init__(self, latent_dim: int, dim: int, depth: int, num_classes: int) -> None:
        super().__init__(latent_dim, dim, depth, num_classes)
        self.register_buffer("w_avg", torch.zeros(dim))

    def mean_style(self, labels: Tensor | None) -> Tensor:
        return self.measure_mean_style(labels) if self.takes_vectors else self.w_avg[None]


class Generator(nn.Module):
    """Its running means move in two stages, so that they do not depend on how a batch is split.

    `forward` with `observe` adds to `observed`, and `update_means` ends the step.
    """

    observes_batches = True
    magnitude_ema: Tensor
    observed: Tensor

    def __init__(
        self,
        mapping: TrackedMapping,
        bands: list[Band],
        widths: list[int],
        channels: int,
        kernel: int,
        radial: bool,
        clamp: float | None,
    ) -> None:
        super().__init__()
        self.latent_dim, self.mapping = mapping.latent_dim, mapping
        self.input = FourierFeatures(widths[0], mapping.dim, bands[0])
        self.layers = nn.ModuleList()
        for layer, outputs in enumerate(widths):
            before, is_radial = max(layer - 1, 0), radial and layer < len(widths) - CRITICAL_LAYERS
            activation = FilteredLeakyReLU(bands[before], bands[layer], kernel - 1, is_radial, clamp)
            self.layers.append(Layer(widths[before], outputs, mapping.dim, kernel, activation))
        self.to_image = ToImage(widths[-1], channels, mapping.dim, clamp)
        self.register_buffer("magnitude_ema", torch.ones(len(bands)))  # The mean square of each layer's input.
        self.register_buffer("observed", torch.zeros(1 + mapping.dim + len(bands)))  # A count, and sums for the means.

    def forward(
        self, z: Tensor, labels: Tensor | None = None, return_styles: bool = False, observe: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        w = self.styles(z, labels)
        images = self.synthesize(w, observe)
        return (images, w) if return_styles else images

    def styles(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """A style for the input, each layer and the image (N x layers + 2 x dim)."""
        return self.mapping(z, labels)[:, None].repeat(1, len(self.layers) + 2, 1)

    def synthesize(self, w: Tensor, observe: bool = False) -> Tensor:
        first, *styles = w.unbind(1)
        x, magnitudes = self.input(first), []
        for layer, style, gain in zip([*self.layers, None], styles, self.magnitude_ema.rsqrt().unbind(), strict=True):
            if observe:
                magnitudes.append(widen(x.detach()).square().mean((1, 2, 3))[:, None])
            x = self.to_image(x * gain, style) if layer is None else layer(x, style, gain)
        if observe:
            self.observed.add_(torch.cat([torch.ones_like(first[:, :1]), first.detach(), *magnitudes], dim=1).sum(0))
        return OUTPUT_SCALE * x

    def truncated(self, z: Tensor, labels: Tensor | None, psi: float) -> Tensor:
        """Pull the styles toward their mean: `psi` of 1 leaves them, and 0 gives the average image."""
        return self.synthesize(torch.lerp(self.mapping.mean_style(labels)[:, None], self.styles(z, labels), psi))

    def update_means(self, images: int, sum_over_ranks: Callable[[Tensor], object] | None = None) -> None:
        """Call this on all ranks after a step, in which D trained on `images` fakes."""
        if sum_over_ranks:
            sum_over_ranks(self.observed)
        count, styles, magnitudes = self.observed.split([1, self.mapping.dim, len(self.magnitude_ema)])
        for mean, total, decay in [
            (self.mapping.w_avg, styles, MEAN_STYLE_DECAY),
            (self.magnitude_ema, magnitudes, 0.5 ** (images / MAGNITUDE_HALF_LIFE)),
        ]:
            mean.copy_(torch.where(count > 0, mean.lerp(total / count, 1 - decay), mean))
        self.observed.zero_()


class FourierFeatures(nn.Module):
    """Fixed plane waves, which a style turns and shifts, mixed by a learned matrix.

    `transform` takes a point (x, y, 1) of the image, whose side is 1, to the point of the scene that it shows.
    """

    freqs: Tensor
    phases: Tensor
    transform: Tensor

    def __init__(self, width: int, style_dim: int, band: Band) -> None:
        super().__init__()
        self.band = band
        self.weight = nn.Parameter(torch.randn(width, width))
        self.affine = Dense(style_dim, 4)  # A direction and a shift, at first the same for all styles.
        nn.init.zeros_(self.affine.weight)
        nn.init.ones_(self.affine.bias[:1])
        radii, angles = band.cutoff * torch.rand(width, 1).sqrt(), 2 * math.pi * torch.rand(width, 1)
        self.register_buffer("freqs", radii * torch.cat([angles.cos(), angles.sin()], dim=1))
        self.register_buffer("phases", torch.rand(width) - 0.5)
        self.register_buffer("transform", torch.eye(3))

    def forward(self, w: Tensor) -> Tensor:
        pose, dtype, (cutoff, _, rate, size) = self.affine(w), compute_dtype(w), self.band
        with without_autocast(w):
            cos, sin, right, down = (pose / pose[:, :2].square().sum(1, keepdim=True).sqrt())[..., None].unbind(1)
            across, along = self.freqs.unbind(1)
            across, along = across * cos + along * sin, along * cos - across * sin
            waves = torch.stack([across, along, self.phases - across * right - along * down], dim=2)
            across, along, phases = (waves[..., None] * self.transform).sum(2)[:, None, None].unbind(-1)
            # A transform that shrinks the scene would take some waves past what the map can hold.
            excess = (across.square() + along.square()).detach().sqrt() - cutoff
            amplitudes = (1 - excess / (rate / 2 - cutoff)).clamp(0, 1)
            y, x = ((torch.arange(side, device=w.device, dtype=pose.dtype) + 0.5 - side / 2) / rate for side in size)
            features = amplitudes * torch.sin(2 * math.pi * (along * y[:, None, None] + across * x[:, None] + phases))
        weight = self.weight[..., None, None] / len(self.weight) ** 0.5
        return conv2d(features.permute(0, 3, 1, 2).to(dtype), weight)


class Layer(nn.Module):
    """A modulated and demodulated convolution of its input times `gain`, a bias, and the activation."""

    def __init__(self, inputs: int, outputs: int, style_dim: int, kernel: int, activation: nn.Module) -> None:
        super().__init__()
        self.affine = Dense(style_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activation = activation

    def forward(self, x: Tensor, w: Tensor, gain: Tensor) -> Tensor:
        # Demodulation cancels both scales, but fp16 needs them meanwhile.
        style = unit_mean_square(self.affine(w))
        weight = self.weight * self.weight.square().sum((1, 2, 3), keepdim=True).rsqrt()
        x = conv2d(x * per_channel(style * gain, x), weight, padding=weight.shape[2] - 1)
        x = torch.addcmul(per_channel(GAIN * self.bias, x), x, per_channel(demodulation(weight, style), x))
        return self.activation(x)
