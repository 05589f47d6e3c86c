"""Vocos (Siuzdak, arXiv:2306.00814). Its layers have the published names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.backend.autocast import without_autocast
from gan_ddp.config.schema import PositiveCount, Resolution
from gan_ddp.data.sound.mel import Mel, Size, hann
from gan_ddp.distributed.global_mean import widen
from gan_ddp.models.audio import discriminators
from gan_ddp.models.audio.vocoder import Vocoder
from gan_ddp.models.blueprint import Blueprint

PUBLISHED_MEL = Mel(24_000, "vocos", bands=100, high=None, centred=True)
_WIDTH, _LOUDEST = 512, 100


def build(
    resolution: Resolution,
    channels: int,
    num_classes: int,
    width: PositiveCount = _WIDTH,
    inner_width: PositiveCount | None = None,
    blocks: PositiveCount = 8,
    discriminator_width: PositiveCount | None = None,
    periods: list[PositiveCount] | None = None,
    ffts: list[Size] | None = None,
    mel: Mel | None = None,
) -> Blueprint:
    """ConvNeXt blocks at the frames' rate, which give magnitudes and phases for an inverse STFT.

    D is narrowed as G is, unless it has a width of its own.
    """
    share = discriminators.share_of(discriminator_width, width / _WIDTH)
    return Blueprint(
        lambda: Vocos(width, inner_width or 3 * width, blocks, mel or PUBLISHED_MEL),
        lambda: discriminators.of_vocos(share, periods, ffts),
    )


class Vocos(Vocoder):
    window: Tensor

    def __init__(self, width: int, inner_width: int, blocks: int, mel: Mel) -> None:
        super().__init__(mel)
        self.backbone = _Backbone(mel.bands, width, inner_width, blocks)
        self.head = nn.ModuleDict({"out": nn.Linear(width, mel.fft + 2)})
        self.register_buffer("window", hann(mel.fft, mel.fft), persistent=False)
        self.reach = 3 * (1 + blocks) + mel.fft // mel.hop

    def synthesise(self, mels: Tensor) -> Tensor:
        x, mel = self.backbone(mels), self.mel.convention
        with without_autocast(x):
            logs, phases = self.head["out"](widen(x)).chunk(2, -1)
            magnitudes = logs.clamp(max=math.log(_LOUDEST)).exp()
            frames = torch.fft.irfft(torch.complex(magnitudes * phases.cos(), magnitudes * phases.sin()), mel.fft)
        # `torch.istft` would wait for the device, to check its window.
        kept = slice(mel.padding, mel.padding + mel.samples(mels.shape[2]))
        weights = self.window.square().expand(1, mels.shape[2], -1)
        return (_overlap_add(frames * self.window, mel.hop)[:, kept] / _overlap_add(weights, mel.hop)[:, kept])[:, None]


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From N x frames x length to N x samples."""
    hops = F.pad(frames, (0, -frames.shape[2] % hop)).split(hop, 2)
    first, *others = (F.pad(each, (0, 0, at, len(hops) - 1 - at)) for at, each in enumerate(hops))
    return sum(others, first).flatten(1)


class _Backbone(nn.Module):
    def __init__(self, bands: int, width: int, inner_width: int, blocks: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Conv1d(bands, width, 7, padding=3), nn.LayerNorm(width, 1e-6)
        self.convnext = nn.Sequential(*(_Block(width, inner_width, 1 / blocks) for _ in range(blocks)))
        self.final_layer_norm = nn.LayerNorm(width, 1e-6)
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d | nn.Linear) and layer.bias is not None:
                nn.init.normal_(layer.weight, 0, 0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, mels: Tensor) -> Tensor:
        """To N x frames x width."""
        return self.final_layer_norm(self.convnext(self.norm(widen(self.embed(mels)).transpose(1, 2))))


class _Block(nn.Module):
    def __init__(self, width: int, inner_width: int, gain: float) -> None:
        super().__init__()
        self.dwconv, self.norm = nn.Conv1d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width, 1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, inner_width), nn.Linear(inner_width, width)
        self.gamma = nn.Parameter(torch.full((width,), gain))

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.norm(self.dwconv(x.transpose(1, 2)).transpose(1, 2))
        return x + self.gamma * self.pwconv2(F.gelu(self.pwconv1(mixed)))
