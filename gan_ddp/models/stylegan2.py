"""StyleGAN2 (Karras et al., arXiv:1912.04958), as configured for ADA (Karras et al., arXiv:2006.06676)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.config.schema import Fraction, PositiveCount
from gan_ddp.models.convolution import compute_dtype, without_autocast
from gan_ddp.models.layers import require_labels, tapered_widths
from gan_ddp.models.resampling import bilinear_down, bilinear_up
from gan_ddp.models.stylegan2_layers import Dense, EqualisedConv, StyledConv, ToImage, append_deviation

MEAN_STYLE_DECAY = 0.995


def build(
    resolution: int,
    channels: int,
    num_classes: int,
    width: PositiveCount = 512,
    latent_dim: PositiveCount | None = None,
    mapping_layers: PositiveCount = 2,
    style_mixing: Fraction = 0.9,
    deviation_group: PositiveCount = 4,
    residual: bool | None = None,
    taper_from: PositiveCount = 32,
) -> tuple[nn.Module, nn.Module]:
    """A mapping net and modulated convolutions with noise; D has minibatch deviation.

    By default latents and styles are as long as `width`, but at least 64, and D is residual above 32x32.
    """
    widths = tapered_widths(resolution, width, taper_from)
    mapping = Mapping(latent_dim or max(width, 64), mapping_layers, num_classes)
    residual = resolution > 32 if residual is None else residual
    return (
        Generator(mapping, widths, channels, style_mixing),
        Discriminator(widths[::-1], channels, num_classes, deviation_group, residual),
    )


class Mapping(nn.Module):
    """From a latent and a class to a style, learning a hundred times slower than the rest."""

    style_sums: Tensor
    style_counts: Tensor

    def __init__(self, dim: int, depth: int, num_classes: int) -> None:
        super().__init__()
        self.dim = dim
        self.embed = nn.Embedding(num_classes, dim) if num_classes else None
        sizes = [2 * dim if num_classes else dim] + [dim] * depth
        self.layers = nn.Sequential(*(Dense(*pair, activate=True, rate=0.01) for pair in pairwise(sizes)))
        # One mean for each class, so that truncation does not pull a sample out of its class.
        self.register_buffer("style_sums", torch.zeros(max(num_classes, 1), dim))
        self.register_buffer("style_counts", torch.zeros(max(num_classes, 1), 1))

    def forward(self, z: Tensor, labels: Tensor | None) -> Tensor:
        inputs = [z] if self.embed is None else [z, self.embed(require_labels(labels))]
        return self.layers(torch.cat([x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt() for x in inputs], dim=1))

    @torch.no_grad()
    def track(self, w: Tensor, labels: Tensor | None) -> None:
        if self.embed is None:
            members = torch.ones_like(w[:, 0])[None]
        else:
            classes = torch.arange(len(self.style_sums), device=w.device)
            members = (classes[:, None] == require_labels(labels)).to(w.dtype)
        with without_autocast(w):
            self.style_sums.addmm_(members, w, beta=MEAN_STYLE_DECAY)
        self.style_counts.mul_(MEAN_STYLE_DECAY).add_(members.sum(1, keepdim=True))

    def mean_style(self, labels: Tensor | None) -> Tensor:
        means = self.style_sums / self.style_counts.clamp(min=1e-20)
        return means if self.embed is None else means[require_labels(labels)]


class Generator(nn.Module):
    """Each size adds its own image to the upsampled sum of the smaller ones."""

    def __init__(self, mapping: Mapping, widths: list[int], channels: int, style_mixing: float) -> None:
        super().__init__()
        self.latent_dim, self.style_mixing = mapping.dim, style_mixing
        self.mapping = mapping
        self.constant = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.convs = nn.ModuleList([StyledConv(widths[0], widths[0], mapping.dim, 4, double=False)])
        for level, (inputs, outputs) in enumerate(pairwise(widths)):
            self.convs.append(StyledConv(inputs, outputs, mapping.dim, 8 << level, double=True))
            self.convs.append(StyledConv(outputs, outputs, mapping.dim, 8 << level, double=False))
        self.to_images = nn.ModuleList(ToImage(width, channels, mapping.dim) for width in widths)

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


class Discriminator(nn.Module):
    """`widths` has one entry a size, down to 4x4. Labels enter by projection."""

    takes_parts = True

    def __init__(self, widths: list[int], channels: int, num_classes: int, group_size: int, residual: bool) -> None:
        super().__init__()
        self.group_size = group_size
        width = widths[-1]
        self.from_image = EqualisedConv(channels, widths[0], 1)
        self.blocks = nn.Sequential(*(DownBlock(*pair, residual) for pair in pairwise(widths)))
        self.conv = EqualisedConv(width + 1, width, 3)
        self.dense = Dense(4 * 4 * width, width, activate=True)
        self.score = Dense(width, width if num_classes else 1)
        self.embed = nn.Embedding(num_classes, width) if num_classes else None

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        x = self.conv(append_deviation(self.blocks(self.from_image(x)), self.group_size, parts))
        scores = self.score(self.dense(x.flatten(1)))
        if self.embed is None:
            return scores.squeeze(1)
        return (scores * F.normalize(self.embed(require_labels(labels)))).sum(1)


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, residual: bool) -> None:
        super().__init__()
        gain = 0.5**0.5 if residual else 1.0  # The sum of two paths keeps the variance of one.
        self.conv1 = EqualisedConv(inputs, inputs, 3)
        self.conv2 = EqualisedConv(inputs, outputs, 3, halve=True, gain=gain)
        self.shortcut = EqualisedConv(inputs, outputs, 1, activate=False, gain=gain) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return y if self.shortcut is None else y + self.shortcut(bilinear_down(x))
