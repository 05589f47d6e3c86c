"""From a mel spectrogram to its waveform (Kong et al., arXiv:2010.05646)."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Annotated, Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from gan_ddp.config.registry import check_arguments
from gan_ddp.config.schema import DataConfig, NonNegative
from gan_ddp.data import TrainingSet
from gan_ddp.data.fields import Mels
from gan_ddp.data.loading import open_clips
from gan_ddp.data.sound.mel import Mel, MelSpectrogram, hann, stft
from gan_ddp.distributed.global_mean import widen
from gan_ddp.distributed.group import Group
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.scene import Scene
from gan_ddp.tasks.task import Task

Decibels = Annotated[float, Field(le=0)]
_RESOLUTIONS = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))  # FFT, hop and window.


class Vocode(Task):
    """`mel` has the keys of a `Mel` but its rate. Each file's peak is drawn from the range `peak_db`.

    D's losses and features are summed, with its `head_weights` and `feature_weights` if it has any.
    """

    compares_pixels = False

    def __init__(
        self,
        mel: dict[str, Any] | None = None,
        mel_l1: NonNegative = 45.0,
        features: NonNegative = 2.0,
        peak_db: tuple[Decibels, Decibels] | None = (-0.4455, -0.4455),
    ) -> None:
        super().__init__()
        self.mel = check_arguments(Mel, mel or {}, "task.mel", supplied=["rate"])
        self.mel_l1, self.features, self.peak_db = mel_l1, features, peak_db

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        data = open_clips(config, group, dataset, Mel(config.sample_rate, **self.mel), self.peak_db)
        self.adapt(data, 1)  # Scores need the spectrogram too.
        return data

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        mel = cast(Mels, data.fields["input"]).mel
        self.mel = mel.settings()
        self.spectrogram = MelSpectrogram(replace(mel, high=None))  # G must also get right what it is not told.
        return {"mel": asdict(mel)}

    def settled_arguments(self) -> dict[str, Any]:
        return {"mel": self.mel}

    def over_heads(self, scene: Scene, losses: list[Tensor]) -> Tensor:
        return _weighted_sum(losses, getattr(scene.nets["discriminator"], "head_weights", None))

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        return {"mel_l1": self.mel_l1 * self._mel_errors(scene.fakes, scene.reals).mean()}

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        terms = self.pretraining_terms(scene)
        if self.features and (fakes := scene.verdict("fake").features):
            with torch.no_grad():
                reals = scene.judge(scene.reals, stream="fake").features
            errors = [widen(fake - real).abs().mean() for fake, real in zip(fakes, reals, strict=True)]
            weights = getattr(scene.nets["discriminator"], "feature_weights", None)
            terms["features"] = self.features * _weighted_sum(errors, weights)
        return terms

    def whole_metrics(self, G: Any, batch: Batch) -> dict[str, Tensor]:
        outputs = self.infer(G, batch)
        return {"mel_l1": self._mel_errors(outputs, batch.reals), "stft": stft_distance(outputs, batch.reals)}

    def _mel_errors(self, fakes: Tensor, reals: Tensor) -> Tensor:
        return (self.spectrogram(fakes) - self.spectrogram(reals)).abs().mean((1, 2))


def _weighted_sum(values: list[Tensor], weights: Iterable[float] | None) -> Tensor:
    weighted = values if weights is None else [each * weight for each, weight in zip(values, weights, strict=True)]
    return torch.stack(weighted).sum()


def stft_distance(fakes: Tensor, reals: Tensor) -> Tensor:
    """Spectral convergence plus the L1 distance of log magnitudes, over three resolutions (arXiv:1910.11480)."""
    both, distances = torch.cat([fakes, reals], 1), []
    both = F.pad(both, (0, max(2048 - both.shape[2], 0)))
    for fft, hop, window in _RESOLUTIONS:
        powers = stft(both, hann(window, fft), hop, fft // 2).square().sum(-1)
        fake, real = powers.clamp(min=1e-8).sqrt().flatten(2).unbind(1)
        distances.append((fake - real).norm(dim=1) / real.norm(dim=1) + (fake / real).log().abs().mean(1))
    return torch.stack(distances).mean(0)
