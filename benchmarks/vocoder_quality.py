"""A vocoder's held-out errors beside an untrained one's and Griffin-Lim's, and what Whisper hears in its ten longest.

python benchmarks/vocoder_quality.py RUN DATA
"""

import re
import sys

import torch
import torchaudio.functional as AF
from torch import Tensor
from torchmetrics.functional.text import word_error_rate
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.inference.real_data import RealData
from gan_ddp.storage.loading import load_model

WHISPER = "openai/whisper-tiny"


class GriffinLim(torch.nn.Module):
    """32 iterations, on the magnitudes that the filters' pseudo-inverse gives."""

    def __init__(self, spectrogram: torch.nn.Module) -> None:
        super().__init__()
        self.mel, self.window, self.inverse = spectrogram.convention, spectrogram.window, spectrogram.filters.pinverse()

    def forward(self, mels: Tensor) -> Tensor:
        mel, magnitudes = self.mel, (self.inverse @ mels.exp()).clamp(min=0)
        waves = AF.griffinlim(magnitudes, self.window, mel.fft, mel.hop, mel.fft, 1, 32, 0.99, None, True)
        return torch.nn.functional.pad(waves, [0 if mel.centred else mel.hop // 2] * 2)[:, None]


@torch.no_grad()
def main(run: str, source: str) -> None:
    torch.manual_seed(0)
    model = load_model(run)
    G, description, task = model.generator, model.description, model.description.build_task(False)
    data, is_held_out = RealData(source, {}).unseen_by([description], description, task, Group())
    assert is_held_out
    clips = [Probe(task, data, model.device).whole(G, index, False) for index in range(len(data))]
    nets = {
        "untrained": description.build(False).eval(),
        f"step {description.step}": G,
        "Griffin-Lim": GriffinLim(G.mel),
    }
    for name, net in nets.items():
        scores = [task.whole_metrics(net, clip) for clip in clips]
        means = (f"{key} {torch.cat([each[key] for each in scores]).mean():.3f}" for key in scores[0])
        print(f"{name}, on {len(clips)} clips: {', '.join(means)}")

    processor, whisper = (kind.from_pretrained(WHISPER) for kind in (WhisperProcessor, WhisperForConditionalGeneration))

    def hear(waves: Tensor) -> str:
        samples = AF.resample(waves.flatten(), G.sample_rate, 16_000).numpy()
        features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        text = processor.batch_decode(whisper.generate(features, language="en"), skip_special_tokens=True)[0]
        return " ".join(re.findall(r"[\w']+", text.lower()))

    longest = sorted(clips, key=lambda clip: -clip.reals.shape[2])[:10]
    real = [hear(clip.reals) for clip in longest]
    print(f"Real, {sum(len(text.split()) for text in real)} words:", *real, sep="\n  ")
    for name, net in list(nets.items())[1:]:
        heard = [hear(net(clip.condition)) for clip in longest]
        print(f"{name}, word error rate {word_error_rate(heard, real):.1%} against those:", *heard, sep="\n  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
