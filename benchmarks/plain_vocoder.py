"""HiFi-GAN V1 from stock layers, trained in the order of its authors' loop.

G runs once a step. D steps on the reals and then the fakes, and G steps through both, with D's weights left free. Its
batch is made once, it keeps no average, and its log-mel loss is gan_ddp's. The layers have the published names, so the
tests also take these nets as a reference.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import spectral_norm
from torch.nn.utils.parametrizations import weight_norm

from gan_ddp.config.schema import Config
from gan_ddp.data.sound.files import write_wav
from gan_ddp.data.sound.mel import Mel, MelSpectrogram
from gan_ddp.training.machine import Precision

Results = list[list[Tensor]]  # For each discriminator, its features and last its logits.


def stand_ins(folder: Path) -> list[str]:
    """Overrides for recordings of noise, which cost what speech does."""
    for number, samples in enumerate(np.random.default_rng(0).normal(0, 0.1, (40, 22_050))):
        with (folder / f"{number}.wav").open("wb") as file:
            write_wav([samples], 22_050, file)
    return [f"data.source={folder}"]


class Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.convs1, self.convs2 = (
            nn.ModuleList(weight_norm(nn.Conv1d(width, width, kernel, 1, kernel // 2 * d, d)) for d in dilations)
            for dilations in ((1, 3, 5), (1, 1, 1))
        )

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.convs1, self.convs2, strict=True):
            x = x + second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1))
        return x


class Generator(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        widths = [max(width >> stage, 1) for stage in range(5)]
        self.conv_pre = weight_norm(nn.Conv1d(80, width, 7, padding=3))
        self.ups = nn.ModuleList(
            weight_norm(nn.ConvTranspose1d(*ends, 2 * stride, stride, stride // 2))
            for ends, stride in zip(pairwise(widths), (8, 8, 2, 2), strict=True)
        )
        self.resblocks = nn.ModuleList(Block(each, kernel) for each in widths[1:] for kernel in (3, 7, 11))
        self.conv_post = weight_norm(nn.Conv1d(widths[-1], 1, 7, padding=3))

    def forward(self, mels: Tensor) -> Tensor:
        x = self.conv_pre(mels)
        for stage, up in enumerate(self.ups):
            x = up(F.leaky_relu(x, 0.1))
            x = sum(block(x) for block in self.resblocks[3 * stage : 3 * stage + 3]) / 3
        return self.conv_post(F.leaky_relu(x)).tanh()


class Stack(nn.Module):
    def __init__(self, convs: list[nn.Module], norm: Callable[[nn.Module], nn.Module] = weight_norm) -> None:
        super().__init__()
        self.convs, self.conv_post = nn.ModuleList(map(norm, convs[:-1])), norm(convs[-1])

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [x := F.leaky_relu(conv(x), 0.1) for conv in self.convs]
        return [*features, self.conv_post(x)]


class Discriminator(nn.Module):
    PERIODS = (2, 3, 5, 7, 11)

    def __init__(self, width: int = 512) -> None:
        def n(channels: int) -> int:
            return max(channels * width // 512, 16) if channels > 1 else 1

        super().__init__()
        columns = [(1, 32, 5, 3), (32, 128, 5, 3), (128, 512, 5, 3), (512, 1024, 5, 3), (1024, 1024, 5, 1)]
        columns += [(1024, 1, 3, 1)]
        lines = [(1, 128, 15, 1, 1), (128, 128, 41, 2, 4), (128, 256, 41, 2, 16), (256, 512, 41, 4, 16)]
        lines += [(512, 1024, 41, 4, 16), (1024, 1024, 41, 1, 16), (1024, 1024, 5, 1, 1), (1024, 1, 3, 1, 1)]
        by_period = [
            Stack([nn.Conv2d(n(a), n(b), (k, 1), (s, 1), (k // 2, 0)) for a, b, k, s in columns]) for _ in self.PERIODS
        ]
        by_scale = [
            Stack([nn.Conv1d(n(a), n(b), k, s, k // 2, groups=g) for a, b, k, s, g in lines], norm)
            for norm in (spectral_norm, weight_norm, weight_norm)
        ]
        self.mpd, self.msd = (nn.ModuleDict({"discriminators": nn.ModuleList(each)}) for each in (by_period, by_scale))

    def forward(self, reals: Tensor, fakes: Tensor) -> tuple[Results, Results]:
        return self.judge(reals), self.judge(fakes)

    def judge(self, x: Tensor) -> Results:
        results = [
            net(F.pad(x, (0, -x.shape[2] % period), "reflect").view(len(x), 1, -1, period))
            for net, period in zip(self.mpd.discriminators, self.PERIODS, strict=True)
        ]
        for halvings, net in enumerate(self.msd.discriminators):
            results.append(net(x := F.avg_pool1d(x, 4, 2, 2) if halvings else x))
        return results


def d_loss(on_reals: Results, on_fakes: Results) -> Tensor:
    pairs = zip(on_reals, on_fakes, strict=True)
    return sum((1 - real[-1]).square().mean() + fake[-1].square().mean() for real, fake in pairs)


def g_loss(on_reals: Results, on_fakes: Results) -> Tensor:
    """Without the mel term."""
    layers = (pair for nets in zip(on_reals, on_fakes, strict=True) for pair in zip(*nets, strict=True))
    return sum((1 - fake[-1]).square().mean() for fake in on_fakes) + 2 * sum((a - b).abs().mean() for a, b in layers)


def steps(config: Config, size: int, precision: Precision, wrap: Callable[[nn.Module], nn.Module]) -> Iterator[Tensor]:
    """G's loss after each step on `size` segments, without end. `wrap` puts a net on its device."""
    width, device = config.model.args.get("width", 512), precision.device
    G, D = wrap(Generator(width)), wrap(Discriminator(width))
    optimizers = {net: torch.optim.AdamW(net.parameters(), 2e-4, (0.8, 0.99)) for net in (G, D)}
    to_mels, for_loss = (MelSpectrogram(mel).to(device) for mel in (Mel(), replace(Mel(), high=None)))
    reals = 0.1 * torch.randn(size, 1, config.data.segment, device=device)
    mels, wanted = to_mels(reals), for_loss(reals)

    def descend(net: nn.Module, loss: Tensor) -> None:
        optimizers[net].zero_grad()
        loss.backward()
        optimizers[net].step()

    while True:
        with precision.autocast():
            fakes = G(mels)
            loss = d_loss(*D(reals, fakes.detach()))
        descend(D, loss)
        with precision.autocast():
            loss = g_loss(*D(reals, fakes)) + 45 * F.l1_loss(for_loss(fakes), wanted)
        descend(G, loss)
        yield loss
