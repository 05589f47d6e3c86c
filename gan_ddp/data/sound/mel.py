"""A mel convention: all that decides which spectrogram a waveform has."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ConfigDict, Field
from torch import Tensor, nn

from gan_ddp.backend.autocast import without_autocast
from gan_ddp.config.schema import NonNegative, Positive, PositiveCount
from gan_ddp.distributed.global_mean import widen
from gan_ddp.errors import UserError

Size = Annotated[PositiveCount, Field(le=2**14)]
_UNDERSHOOT, _OVERSHOOT = 3.0, 1.0  # An acoustic model's mels stray a little from what a waveform can give.


@dataclass(frozen=True)
class Mel:
    """The natural log of filtered STFT magnitudes. The defaults are HiFi-GAN's.

    The style `hifigan` has Slaney's scale and filters of equal area, and `vocos` has HTK's and filters of equal height.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    rate: PositiveCount = 22_050
    style: Literal["hifigan", "vocos"] = "hifigan"
    bands: Annotated[PositiveCount, Field(le=1024)] = 80
    fft: Size = 1024
    window: Size | None = None  # None: as long as the FFT.
    hop: Size = 256
    low: NonNegative = 0.0
    high: Positive | None = 8000.0  # None: half the rate.
    centred: bool = False  # Frame i lies on sample i * hop, and not half a hop later.

    def __post_init__(self) -> None:
        if not self.low < self.top <= self.rate / 2:
            raise UserError(
                f"The mel bands span {self.low:g} to {self.top:g} Hz, and a rate of {self.rate} holds 0 to "
                f"{self.rate / 2:g}. Set task.mel.high=null and a lower task.mel.low, or raise data.sample_rate."
            )
        if not self.hop < (self.window or self.fft) <= self.fft or self.fft % 2 or self.hop % 2:
            raise UserError("In task.mel, hop must be below window, window at most fft, and hop and fft even.")

    def __str__(self) -> str:
        return (
            f"{self.bands} bands from {self.low:g} to {self.top:g} Hz at {self.rate} Hz, FFT {self.fft}, "
            f"hop {self.hop}, {'' if self.centred else 'not '}centred, natural log, style {self.style}"
        )

    def settings(self) -> dict[str, Any]:
        """As `task.mel` has them."""
        return {key: value for key, value in asdict(self).items() if key != "rate"}

    @property
    def top(self) -> float:
        return self.high or self.rate / 2

    @property
    def floor(self) -> float:
        return 1e-5 if self.style == "hifigan" else 1e-7

    @property
    def padding(self) -> int:
        """Samples that are mirrored at each end."""
        return (self.fft - self.hop * (not self.centred)) // 2

    def frames(self, samples: int) -> int:
        return samples // self.hop + self.centred

    def samples(self, frames: int) -> int:
        return (frames - self.centred) * self.hop

    def rounded_up(self, samples: int) -> int:
        """The next length that has whole frames, and is long enough to be mirrored."""
        return -(-max(samples, self.fft) // self.hop) * self.hop

    def filters(self) -> np.ndarray:
        """Triangles, as bands x frequencies."""
        if self.style == "hifigan":  # Linear up to 1 kHz, and logarithmic from there.
            step = math.log(6.4) / 27
            ends = (hz * 0.015 if hz < 1000 else 15 + math.log(hz / 1000) / step for hz in (self.low, self.top))
            mels = np.linspace(next(ends), next(ends), self.bands + 2)
            corners = np.where(mels < 15, mels / 0.015, 1000 * np.exp(step * (mels - 15)))
        else:
            corners = np.geomspace(700 + self.low, 700 + self.top, self.bands + 2) - 700
        hertz = np.linspace(0, self.rate / 2, self.fft // 2 + 1)
        triangles = np.stack([np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(self.bands)])
        return triangles * (2 / (corners[2:] - corners[:-2]))[:, None] if self.style == "hifigan" else triangles

    def objection(self, mels: np.ndarray) -> str | None:
        """Why no waveform could have these values, if that can be told."""
        low, high = float(mels.min()), float(mels.max())
        # By Parseval, for a waveform at full scale under a Hann window.
        loudest = np.linalg.norm(self.filters(), axis=1).max() * math.sqrt(
            self.fft * (self.window or self.fft) * 3 / 16
        )
        least, most = math.log(self.floor), math.log(loudest)
        if not math.isfinite(low + high):
            return "some of its values are not finite"
        if low < least - _UNDERSHOOT or high > most + _OVERSHOOT:
            return f"its values span {low:.3g} to {high:.3g}, and the model's mels {least:.3g} to {most:.3g}"
        if low >= 0 and mels.mean() < 1:
            return "none of its values is negative, so they are no logarithms"
        return None


class MelSpectrogram(nn.Module):
    """From N x 1 x samples, or any other leading axes, to N x bands x frames."""

    window: Tensor
    filters: Tensor

    def __init__(self, convention: Mel) -> None:
        super().__init__()
        self.convention = convention
        self.register_buffer("window", hann(convention.window or convention.fft, convention.fft), persistent=False)
        self.register_buffer("filters", torch.tensor(convention.filters(), dtype=torch.float32), persistent=False)

    def forward(self, waves: Tensor) -> Tensor:
        mel = self.convention
        if waves.ndim > 2 and waves.shape[-2] != 1:
            raise UserError(f"Waves are N x 1 x samples, and these are {tuple(waves.shape)}. Average their channels.")
        if waves.shape[-1] < max(mel.padding + 1, mel.hop):
            raise UserError(f"{waves.shape[-1]} samples are too few for a spectrogram. Pad them to {mel.fft}.")
        with without_autocast(waves):
            parts = stft(waves.squeeze(-2) if waves.ndim > 2 else waves, self.window, mel.hop, mel.padding)
            magnitudes = (parts.square().sum(-1) + (1e-9 if mel.style == "hifigan" else 1e-30)).sqrt()
            return (self.filters.to(magnitudes) @ magnitudes).clamp(min=mel.floor).log()


def hann(length: int, fft: int) -> Tensor:
    """In the middle of an FFT's frame."""
    return F.pad(torch.hann_window(length), ((fft - length) // 2, (fft - length + 1) // 2))


def stft(waves: Tensor, window: Tensor, hop: int, padding: int) -> Tensor:
    """As ... x frequencies x frames x (real, imaginary)."""
    padded = F.pad(widen(waves).reshape(-1, waves.shape[-1]), (padding, padding), "reflect")
    spectra = torch.stft(padded, len(window), hop, window=window.to(padded), center=False, return_complex=True)
    return torch.view_as_real(spectra).reshape(*waves.shape[:-1], *spectra.shape[1:], 2)
