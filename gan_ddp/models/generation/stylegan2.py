"""StyleGAN2 (Karras et al., arXiv:1912.04958), as configured for ADA (Karras et al., arXiv:2006.06676)."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import Fraction, Positive, PositiveCount, Resolution
from gan_ddp.models.blueprint import Blueprint
from gan_ddp.models.generation.pyramid import Pyramid, pyramid
from gan_ddp.models.generation.stylegan2_discriminator import Discriminator, Variant
from gan_ddp.models.generation.stylegan2_layers import Mapping, StyledConv, ToImage
from gan_ddp.models.ops.convolution import compute_dtype, without_autocast
from gan_ddp.models.ops.labels import require_labels
from gan_ddp.models.ops.layers import one_for_each, tapered_widths
from gan_ddp.models.ops.resampling import bilinear_up

MEAN_STYLE_DECAY = 0.995


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = 512,
    latent_dim: PositiveCount | None = None,
    mapping_layers: PositiveCount = 2,
    style_mixing: Fraction = 0.9,
    deviation_group: PositiveCount = 4,
    residual: bool | None = None,
    taper_from: PositiveCount = 32,
    widths: list[PositiveCount] | None = None,
    style_dim: PositiveCount | None = None,
    clamp: Positive | None = None,
    discriminator: Variant | None = None,
) -> Blueprint:
    """A mapping net and modulated convolutions with noise; D has minibatch deviation.

    By default latents and styles are as long as `width`, but at least 64, and D is residual above 32x32.
    """
    sizes = pyramid("stylegan2", resolution)
    widths = one_for_each(
        widths or tapered_widths(sizes.nominal_side, width, taper_from), sizes.doublings + 1, "widths"
    )
    latent_dim = latent_dim or max(width, 64)
    mapping = latent_dim, style_dim or latent_dim, mapping_layers, num_classes
    residual, variant = sizes.nominal_side > 32 if residual is None else residual, discriminator or Variant()
    return Blueprint(
        lambda: Generator(TrackedMapping(*mapping), sizes, widths, channels, style_mixing, clamp),
        lambda: Discriminator(sizes, widths, channels, num_classes, deviation_group, residual, variant),
    )


class TrackedMapping(Mapping):
    """It keeps a mean style for each class, so that truncation does not pull a sample out of its class."""

    style_sums: Tensor
    style_counts: Tensor

    def __init__(self, latent_dim: int, dim: int, depth: int, num_classes: int) -> None:
        super().__init__(latent_dim, dim, depth, num_classes)
        self.register_buffer("style_sums", torch.zeros(max(num_classes, 1), dim))
        self.register_buffer("style_counts", torch.zeros(max(num_classes, 1), 1))

    @torch.no_grad()
    def track(self, w: Tensor, labels: Tensor | None) -> None:
        if self.takes_vectors:
            return
        if self.embed is None:
            members = torch.ones_like(w[:, 0])[None]
        else:
            classes = torch.arange(len(self.style_sums), device=w.device)
            members = (classes[:, None] == require_labels(labels)).to(w.dtype)
        with without_autocast(w):
            self.style_sums.addmm_(members, w, beta=MEAN_STYLE_DECAY)
        self.style_counts.mul_(MEAN_STYLE_DECAY).add_(members.sum(1, keepdim=True))

    def mean_style(self, labels: Tensor | None) -> Tensor:
        if self.takes_vectors:
            return self.measure_mean_style(labels)
        means = self.style_sums / self.style_counts.clamp(min=1e-20)
        return means if self.embed is None else means[require_labels(labels)]


class Generator(nn.Module):
    """Each size adds its own image to the upsampled sum of the smaller ones."""

    def __init__(
        self,
        mapping: TrackedMapping,
        sizes: Pyramid,
        widths: list[int],
        channels: int,
        style_mixing: float,
        clamp: float | None,
    ) -> None:
        super().__init__()
        self.latent_dim, self.style_mixing = mapping.latent_dim, style_mixing
        self.mapping = mapping
        self.constant = nn.Parameter(torch.randn(1, widths[0], *sizes.base))
        conv = partial(StyledConv, style_dim=mapping.dim, clamp=clamp)
        self.convs = nn.ModuleList([conv(widths[0], widths[0], size=sizes.base, double=False)])
        for level, (inputs, outputs) in enumerate(pairwise(widths), start=1):
            self.convs.append(conv(inputs, outputs, size=sizes.size(level), double=True))
            self.convs.append(conv(outputs, outputs, size=sizes.size(level), double=False))
        self.to_images = nn.ModuleList(ToImage(width, channels, mapping.dim, clamp) for width in widths)

    def forward(
        self, z: Tensor, labels: Tensor | None = None, return_styles: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        w = self.styles(z, labels)
        images = self.synthesize(w)
        return (images, w) if return_styles else images

    def styles(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """A style for each layer (N x layers x dim). In training, some samples switch to a second one part-way."""
        layers = len(self.convs) + 1
        w = self.mapping(z, labels)
        if self.training:
            self.mapping.track(w, labels)
        w = w[:, None].repeat(1, layers, 1)
        if self.training and self.style_mixing:
            mixes = torch.rand(len(z), 1, 1, device=z.device) < self.style_mixing
            switch = torch.randint(1, layers, (len(z), 1, 1), device=z.device)
            switched = mixes & (torch.arange(layers, device=z.device)[:, None] >= switch)
            w = torch.where(
                switched, self.mapping(torch.randn(z.shape, device=z.device, dtype=z.dtype), labels)[:, None], w
            )
        return w

    def synthesize(self, w: Tensor) -> Tensor:
        styles = w.unbind(1)
        x = self.convs[0](self.constant.to(compute_dtype(w)), styles[0])
        images = self.to_images[0](x, styles[1])
        for level in range(1, len(self.to_images)):
            for layer in (2 * level - 1, 2 * level):
                x = self.convs[layer](x, styles[layer])
            images = bilinear_up(images) + self.to_images[level](x, styles[2 * level + 1])
        return images

    def truncated(self, z: Tensor, labels: Tensor | None, psi: float) -> Tensor:
        """Pull the styles toward their mean: `psi` of 1 leaves them, and 0 gives the class's average image."""
        return self.synthesize(torch.lerp(self.mapping.mean_style(labels)[:, None], self.styles(z, labels), psi))
