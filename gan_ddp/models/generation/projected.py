"""A discriminator of small heads on the features of a frozen, pretrained net (Sauer et al., arXiv:2111.01007)."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gan_ddp.data.pixels import first_colours
from gan_ddp.models.backbones import Backbone, build_backbone, imagenet_statistics, naming_the_mend
from gan_ddp.models.ops.convolution import compute_dtype, conv2d
from gan_ddp.models.ops.labels import LabelEmbedding

_TAPS = ("relu2_2", "relu3_3", "relu4_3", "relu5_3")
_STRIDES = (4, 8, 16, 32)
_TAP_WIDTHS = {"resnet18": (64, 128, 256, 512), "dinov2": (384,) * 4}


class Discriminator(nn.Module):
    """Gives a list of patch logits: a head's on the pixels, if it has `pixel_halvings`, and one for each tap."""

    takes_parts = True  # Real and fake pass the convolutions together, and batch norm apart.
    has_taps = True

    def __init__(
        self,
        backbone: str,
        weights: str | None,
        least_side: int,
        width: int,
        channels: int,
        num_classes: int,
        pixel_halvings: int,
    ) -> None:
        super().__init__()
        self.backbone, self.least_side = _Pretrained(backbone, weights), max(least_side, 2 * _STRIDES[-1])
        widths = [width * 2**level for level in range(len(_TAPS))]
        pixel_widths = [max(widths[-1] >> level, width // 2) for level in reversed(range(pixel_halvings))]
        self.pixel_head = Head([channels, *pixel_widths], num_classes, batch_norm=False) if pixel_halvings else None
        self.projection = RandomProjection(_TAP_WIDTHS[backbone], widths)
        self.heads = nn.ModuleList(Head([width, *widths][tap:], num_classes) for tap in range(len(_TAPS)))

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> list[Tensor]:
        # The backbone is nearly blind to colour, so the pixels count as much as all its taps together.
        logits = [] if self.pixel_head is None else [self.pixel_head(x, labels, parts)] * len(_TAPS)
        maps = self.projection(self.taps(x, self.least_side), _cells(x, self.least_side))
        return logits + [head(features, labels, parts) for head, features in zip(self.heads, maps, strict=True)]

    def taps(self, x: Tensor, side: int) -> list[Tensor]:
        """The backbone's feature maps. Smaller images are enlarged to `side`, though no further than for the heads."""
        x = _resized(first_colours(x), [count * _STRIDES[-1] for count in _cells(x, min(side, self.least_side))])
        backbone, mean, deviation = self.backbone.on(x.device, compute_dtype(x))
        return backbone(((x - mean) / deviation).to(mean.dtype, memory_format=torch.channels_last))


@dataclass
class _Pretrained:
    """A constant, and no part of D's state: nothing trains, shards or saves it. It is read at its first use."""

    name: str
    weights: str | None
    _placed: dict[tuple[torch.device, torch.dtype], tuple[Backbone, Tensor, Tensor]] = field(default_factory=dict)

    def on(self, device: torch.device, dtype: torch.dtype) -> tuple[Backbone, Tensor, Tensor]:
        """The net, with the mean and the deviation of its input."""
        if (device, dtype) not in self._placed:
            mend = "model.args.backbone_weights takes a local file, and model.args.backbone another net."
            with torch.device("cpu"), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                with naming_the_mend(mend):
                    net: Any = build_backbone(self.name, _TAPS, self.weights).requires_grad_(False).eval().fused()
                mean, deviation = (each.to(device, dtype) for each in imagenet_statistics())
                self._placed[device, dtype] = net.to(device, dtype, memory_format=torch.channels_last), mean, deviation
        return self._placed[device, dtype]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class RandomProjection(nn.Module):
    """Fixed random mixes across channels and then scales, so that the heads cannot settle on a few features."""

    def __init__(self, inputs: tuple[int, ...], widths: list[int]) -> None:
        super().__init__()
        self.across_channels = nn.ModuleList(_RandomMix(*pair) for pair in zip(inputs, widths, strict=True))
        self.across_scales = nn.ModuleList(_RandomMix(wide, narrow) for narrow, wide in pairwise([widths[0], *widths]))

    def forward(self, taps: list[Tensor], cells: list[int]) -> list[Tensor]:
        """Each result has twice its tap's size."""
        maps: list[Tensor] = []
        for tap in reversed(range(len(taps))):
            size = [count * _STRIDES[-1] // _STRIDES[tap] for count in cells]
            x = _resized(self.across_channels[tap](taps[tap]), size)  # A transformer's maps all have one size.
            x = self.across_scales[tap](x + maps[0] if maps else x)  # It commutes with the doubling.
            maps.insert(0, _resized(x, [2 * side for side in size], align_corners=True))
        return maps


class _RandomMix(nn.Module):
    matrix: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.randn(outputs, inputs, 1, 1) / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.matrix)


class Head(nn.Module):
    """Halves the size from each of `widths` to the next, and scores 4x4 patches. Labels enter by projection."""

    def __init__(self, widths: list[int], num_classes: int, batch_norm: bool = True) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(DownBlock(narrow, wide, batch_norm) for narrow, wide in pairwise(widths))
        self.score = nn.Conv2d(widths[-1], 1, 4, bias=False)
        spectral_norm(self.score)
        self.embed = LabelEmbedding(num_classes, widths[-1]) if num_classes else None
        if self.embed is not None:
            nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, x: Tensor, labels: Tensor | None, parts: int) -> Tensor:
        for block in self.blocks:
            x = block(x, parts)
        logits = conv2d(x, self.score.weight, padding=int(min(x.shape[2:]) < 4)).flatten(1)
        if self.embed is not None:
            logits = logits + (x.mean((2, 3)) * self.embed(labels)).sum(1, keepdim=True)
        return logits


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, batch_norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(outputs) if batch_norm else None
        if not batch_norm:  # Batch norm would cancel both a bias and spectral norm.
            spectral_norm(self.conv)

    def forward(self, x: Tensor, parts: int) -> Tensor:
        x = conv2d(x, self.conv.weight, self.conv.bias, stride=2, padding=1)
        if self.norm is not None:
            x = torch.cat([self.norm(part) for part in x.chunk(parts)])
        return F.leaky_relu(x, 0.2)


def _cells(x: Tensor, least_side: int) -> list[int]:
    """The size of the deepest tap's map."""
    scale = max(least_side / min(x.shape[2:]), 1)
    return [math.ceil(side * scale / _STRIDES[-1] - 1e-6) for side in x.shape[2:]]


def _resized(x: Tensor, size: list[int], align_corners: bool = False) -> Tensor:
    if list(x.shape[2:]) == size:
        return x
    return F.interpolate(x, size, mode="bilinear", align_corners=align_corners).to(x.dtype)
