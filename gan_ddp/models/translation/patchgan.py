"""The PatchGAN discriminator (Isola et al., arXiv:1611.07004), and its multi-scale form (arXiv:1711.11585)."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.ops.convolution import conv2d

Norm = Literal["batch", "instance"]
Verdict = tuple[Tensor, list[Tensor]]  # N x 1 x h x w logits, and the hidden layers' outputs.


class PatchGAN(nn.Module):
    """One logit for each 70x70 patch. Images with a `side` under 24 have room for only two halvings."""

    takes_parts = True  # Real and fake pass the convolutions together, and batch norm apart.

    def __init__(self, side: int, channels: int, width: int, norm: Norm = "batch") -> None:
        super().__init__()
        halvings = 3 if side >= 24 else 2
        widths = [width * 2**level for level in range(halvings + 1)]
        self.stem = nn.Conv2d(channels, width, 4, 2, 1)
        self.blocks = nn.ModuleList(
            NormalisedConv(narrow, wide, 4, 1 if wide == widths[-1] else 2, norm) for narrow, wide in pairwise(widths)
        )
        self.score = nn.Conv2d(widths[-1], 1, 4, 1, 1)
        initialise(self.modules())

    def forward(self, x: Tensor, parts: int = 1) -> Verdict:
        features = [conv2d(x, self.stem.weight, self.stem.bias, stride=2, padding=1, slope=0.2)]
        for block in self.blocks:
            features.append(block(features[-1], parts))
        return conv2d(features[-1], self.score.weight, self.score.bias, padding=1), features


class MultiScalePatchGAN(nn.Module):
    """A PatchGAN for the image, another for half its size, and so on."""

    takes_parts = True

    def __init__(self, side: int, channels: int, width: int, scales: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(PatchGAN(side >> level, channels, width) for level in range(scales))

    def forward(self, x: Tensor, parts: int = 1) -> list[Verdict]:
        verdicts: list[Verdict] = []
        for net in self.scales:
            if verdicts:
                x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
            verdicts.append(net(x, parts))
        return verdicts


class NormalisedConv(nn.Module):
    """Convolution, norm, leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, norm: Norm = "batch") -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=norm == "instance")
        self.norm: nn.Module = nn.BatchNorm2d(outputs) if norm == "batch" else nn.InstanceNorm2d(outputs)

    def forward(self, x: Tensor, parts: int = 1) -> Tensor:
        x = conv2d(x, self.conv.weight, cancelled(self.conv.bias), stride=self.conv.stride[0], padding=1)
        x = self.norm(x) if parts == 1 else torch.cat([self.norm(part) for part in x.chunk(parts)])
        return F.leaky_relu(x, 0.2, inplace=True)


def cancelled(bias: Tensor | None) -> Tensor | None:
    """Zeros in place of a published bias that the next layer cancels.

    Its gradient would be pure rounding error, which Adam turns into full steps that differ with the number of ranks.
    """
    return None if bias is None else 0 * bias


def initialise(layers: Iterable[nn.Module]) -> None:
    """Weights from N(0, 0.02), gains from N(1, 0.02), and biases of zero."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d | nn.InstanceNorm2d):
            if layer.weight is not None:
                nn.init.normal_(layer.weight, 1.0 if layer.weight.ndim == 1 else 0.0, 0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
