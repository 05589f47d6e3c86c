"""HiFi-GAN (Kong et al., arXiv:2010.05646). Its layers have the published names."""

import math
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.backend.autocast import without_autocast
from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.data.sound.mel import Mel
from gan_ddp.distributed.global_mean import widen
from gan_ddp.errors import UserError
from gan_ddp.models.audio import discriminators
from gan_ddp.models.audio.layers import SLOPE, Conv, along_time, as_row
from gan_ddp.models.audio.vocoder import Vocoder
from gan_ddp.models.blueprint import Blueprint

Counts = list[PositiveCount]


class Layout(NamedTuple):
    width: int
    strides: list[int]
    stride_kernels: list[int]
    kernels: list[int]  # Of the parallel blocks.
    dilations: list[list[int]]
    is_shallow: bool = False  # One convolution for each dilation, and not two.


_V1 = Layout(512, [8, 8, 2, 2], [16, 16, 4, 4], [3, 7, 11], [[1, 3, 5]] * 3)
VERSIONS = {
    1: _V1,
    2: _V1._replace(width=128),
    3: Layout(256, [8, 8, 4], [16, 16, 8], [3, 5, 7], [[1, 2], [2, 6], [3, 12]], is_shallow=True),
}


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    version: Literal[1, 2, 3] = 1,
    width: PositiveCount | None = None,
    strides: Counts | None = None,
    stride_kernels: Counts | None = None,
    kernels: Counts | None = None,
    dilations: list[Counts] | None = None,
    discriminator_width: PositiveCount | None = None,
    periods: Counts | None = None,
    scales: PositiveCount = 3,
    mel: Mel | None = None,
) -> Blueprint:
    """Transposed convolutions from frames up to samples, with dilated residual blocks between them.

    What is not given is the version's. D is narrowed as G is, unless it has a width of its own.
    """
    usual = VERSIONS[version]
    layout = Layout(
        width or usual.width,
        strides or usual.strides,
        stride_kernels or [2 * stride + stride % 2 for stride in strides or usual.strides],
        kernels or usual.kernels,
        dilations or usual.dilations[: len(kernels or usual.kernels)],
        usual.is_shallow,
    )
    _check(layout, mel)
    hop = math.prod(layout.strides)
    convention = mel or Mel(hop=hop + hop % 2, fft=max(1024, 4 * hop))
    share = discriminators.share_of(discriminator_width, layout.width / usual.width)
    return Blueprint(lambda: HiFiGAN(layout, convention), lambda: discriminators.of_hifigan(share, periods, scales))


def _check(layout: Layout, mel: Mel | None) -> None:
    if mel and math.prod(layout.strides) != mel.hop:
        raise UserError(
            f"The strides {layout.strides} make {math.prod(layout.strides)} samples of a frame, and the mels' hop is "
            f"{mel.hop}. Set model.args.strides to factors of the hop."
        )
    if len(layout.stride_kernels) != len(layout.strides) or any(
        kernel < stride or (kernel - stride) % 2
        for kernel, stride in zip(layout.stride_kernels, layout.strides, strict=True)
    ):
        raise UserError("model.args.stride_kernels needs one for each stride, larger than it by an even number.")
    if len(layout.dilations) != len(layout.kernels) or not all(kernel % 2 for kernel in layout.kernels):
        raise UserError("model.args.kernels must be odd, and model.args.dilations needs a list for each of them.")


class HiFiGAN(Vocoder):
    def __init__(self, layout: Layout, mel: Mel) -> None:
        super().__init__(mel)
        self.layout, width = layout, layout.width
        self.conv_pre, self.ups, self.resblocks = along_time(mel.bands, width, 7), nn.ModuleList(), nn.ModuleList()
        blocks = list(zip(layout.kernels, layout.dilations, strict=True))
        of_blocks = max(kernel // 2 * (sum(dilations) + len(dilations)) for kernel, dilations in blocks)
        reach, rate = 4.0, 1
        for stride, kernel in zip(layout.strides, layout.stride_kernels, strict=True):
            wider, width, rate = width, max(width // 2, 1), rate * stride
            self.ups.append(Conv(nn.ConvTranspose1d(wider, width, kernel, stride, (kernel - stride) // 2)))
            self.resblocks.extend(_Block(width, *block, layout.is_shallow) for block in blocks)
            reach += (kernel + of_blocks) / rate
        self.conv_post, self.reach = along_time(width, 1, 7), math.ceil(reach)

    def synthesise(self, mels: Tensor) -> Tensor:
        x, count = self.conv_pre(as_row(mels)), len(self.layout.kernels)
        for stage, up in enumerate(self.ups):
            x = up(F.leaky_relu(x, SLOPE))
            first, *others = (self.resblocks[stage * count + at](x) for at in range(count))
            x = sum(others, first) / count
        with without_autocast(x):
            waves = self.conv_post(F.leaky_relu(widen(x), 0.01)).tanh()[:, :, 0]
        half = self.mel.convention.hop // 2
        return waves[..., half:-half] if self.mel.convention.centred else waves


class _Block(nn.Module):
    def __init__(self, width: int, kernel: int, dilations: list[int], is_shallow: bool) -> None:
        super().__init__()
        dilated = nn.ModuleList(along_time(width, width, kernel, dilation) for dilation in dilations)
        if is_shallow:
            self.convs = dilated
        else:
            self.convs1, self.convs2 = dilated, nn.ModuleList(along_time(width, width, kernel) for _ in dilations)

    def forward(self, x: Tensor) -> Tensor:
        for convs in zip(*self.children(), strict=True):
            residual = x
            for conv in convs:
                residual = conv(F.leaky_relu(residual, SLOPE))
            x = x + residual
        return x
