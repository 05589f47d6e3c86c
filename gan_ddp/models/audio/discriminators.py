"""Discriminators of waveforms: by period and by scale (HiFi-GAN), and by spectrum (Vocos, after arXiv:2306.06546)."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.backend.autocast import without_autocast
from gan_ddp.data.sound.mel import hann, stft
from gan_ddp.models.audio.layers import SLOPE, ColumnConv, Conv, SpectralConv, as_row, is_plain_cpu

WIDTH = 1024  # Of the widest published layer.
_PERIODS, _FFTS = (2, 3, 5, 7, 11), (2048, 1024, 512)
_BAND_EDGES = (0, 0.1, 0.25, 0.5, 0.75, 1)
# Channels, kernel, stride and groups.
_SCALE_LAYERS = (
    *((128, 15, 1, 1), (128, 41, 2, 4), (256, 41, 2, 16), (512, 41, 4, 16)),
    *((1024, 41, 4, 16), (1024, 41, 1, 16), (1024, 5, 1, 1)),
)


def share_of(width: int | None, share_of_g: float) -> float:
    """Of the published channels."""
    return width / WIDTH if width else min(share_of_g, 1)


def of_hifigan(share: float, periods: Iterable[int] | None, scales: int) -> "Ensemble":
    """Its nets' losses are summed."""
    mpd = [_ByPeriod(period, share, skipped=0) for period in periods or _PERIODS]
    return Ensemble(mpd=(mpd, 1), msd=([_ByScale(halvings, share) for halvings in range(scales)], 1))


def of_vocos(share: float, periods: Iterable[int] | None, ffts: Iterable[int] | None) -> "Ensemble":
    """The losses are averaged in each family, and the spectra's count a tenth."""
    mpd = [_ByPeriod(period, share, skipped=1) for period in periods or _PERIODS]
    mrd = [_BySpectrum(fft, share) for fft in ffts or _FFTS]
    return Ensemble(mpd=(mpd, 1 / len(mpd)), mrd=(mrd, 0.1 / len(mrd)))


class Ensemble(nn.Module):
    """Families of nets, each with the weight of one of its nets. Each net gives its features, and last its logits."""

    takes_parts = True

    def __init__(self, **families: tuple[list[Any], float]) -> None:
        super().__init__()
        for name, (nets, _) in families.items():
            self.add_module(name, nn.ModuleDict({"discriminators": nn.ModuleList(nets)}))
        weighted = [(net, weight) for nets, weight in families.values() for net in nets]
        self.head_weights = [weight for _, weight in weighted]
        self.feature_weights = [weight for net, weight in weighted for _ in range(net.feature_count)]

    def forward(self, waves: Tensor, parts: int = 1) -> list[tuple[Tensor, list[Tensor]]]:
        results = (net(waves) for family in self.children() for net in family.discriminators)  # type: ignore[union-attr]
        return [(features[-1], features) for features in results]


def _narrowed(channels: int, share: float) -> int:
    return 4 * math.ceil(channels * share / 4)


def _through(convs: Iterable[nn.Module], x: Tensor) -> list[Tensor]:
    return [x := F.leaky_relu(conv(x), SLOPE) for conv in convs]


class _ByPeriod(nn.Module):
    """Sees each phase of a period on its own. The first `skipped` layers give no features."""

    def __init__(self, period: int, share: float, skipped: int) -> None:
        super().__init__()
        widths = [1, *(_narrowed(each, share) for each in (32, 128, 512, 1024, 1024))]
        self.convs = nn.ModuleList(
            ColumnConv(nn.Conv2d(*ends, (5, 1), (stride, 1), (2, 0)))
            for ends, stride in zip(pairwise(widths), (3, 3, 3, 3, 1), strict=True)
        )
        self.conv_post = ColumnConv(nn.Conv2d(widths[-1], 1, (3, 1), padding=(1, 0)))
        self.period, self.skipped, self.feature_count = period, skipped, len(widths) - skipped

    def forward(self, waves: Tensor) -> list[Tensor]:
        padded = F.pad(waves, (0, -waves.shape[2] % self.period), "reflect")
        features = _through(self.convs, padded.reshape(len(waves), -1, self.period, 1).permute(0, 3, 1, 2))
        return [*features[self.skipped :], self.conv_post(features[-1])]


class _ByScale(nn.Module):
    def __init__(self, halvings: int, share: float) -> None:
        super().__init__()
        self.convs, kind, inputs = nn.ModuleList(), Conv if halvings else SpectralConv, 1
        for channels, kernel, stride, groups in _SCALE_LAYERS:
            outputs = _narrowed(channels, share)
            groups = math.gcd(math.ceil(groups * share), inputs, outputs)  # Groups get fewer, and not thinner.
            self.convs.append(kind(nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)))
            inputs = outputs
        self.conv_post = kind(nn.Conv1d(inputs, 1, 3, padding=1))
        self.halvings, self.feature_count = halvings, len(self.convs) + 1

    def forward(self, waves: Tensor) -> list[Tensor]:
        for _ in range(self.halvings):
            waves = F.avg_pool1d(waves, 4, 2, 2)
        features = _through(self.convs, waves[:, :, None] if is_plain_cpu(waves) else as_row(waves))
        return [*features, self.conv_post(features[-1])]


class _BySpectrum(nn.Module):
    """Sees the real and imaginary parts of an STFT, with layers of its own for each band of frequencies."""

    window: Tensor

    def __init__(self, fft: int, share: float) -> None:
        super().__init__()
        width = _narrowed(32, share)
        layers = [(2, 9, 1), *[(width, 9, 2)] * 3, (width, 3, 1)]
        self.bands = list(pairwise(int(edge * (fft // 2 + 1)) for edge in _BAND_EDGES))
        self.band_convs = nn.ModuleList(
            nn.ModuleList(Conv(nn.Conv2d(inputs, width, (3, k), (1, step), (1, k // 2))) for inputs, k, step in layers)
            for _ in self.bands
        )
        self.conv_post = Conv(nn.Conv2d(width, 1, 3, padding=1))
        self.register_buffer("window", hann(fft, fft), persistent=False)
        self.feature_count = len(self.bands) * (len(layers) - 1) + 1

    def forward(self, waves: Tensor) -> list[Tensor]:
        waves, fft = waves[:, 0] - waves.mean(2), len(self.window)
        waves = 0.8 * waves / (waves.abs().amax(1, keepdim=True) + 1e-9)
        waves = F.pad(waves, (0, max(fft // 2 + 1 - waves.shape[1], 0)))  # Or it could not be mirrored.
        with without_autocast(waves):
            spectra = stft(waves, self.window, fft // 4, fft // 2).permute(0, 3, 2, 1)
        bands = zip(self.band_convs, self.bands, strict=True)
        stacks = [_through(convs, spectra[..., low:high])[1:] for convs, (low, high) in bands]  # type: ignore[arg-type]
        logits = self.conv_post(torch.cat([stack[-1] for stack in stacks], 3))
        return [*(feature for stack in stacks for feature in stack), logits]
