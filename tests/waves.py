"""A new kind of field in one file, with a task and nets for it: sound, as 16-bit WAV files of one channel."""

import io
import wave
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

import gan_ddp
from gan_ddp.data import open_crops
from gan_ddp.data.fields import Field, Frame
from gan_ddp.data.limits import UnusableFile


@dataclass(frozen=True)
class Sound(Field):
    rate: int = 8000

    kind = "sound"
    suffixes = (".wav",)

    def decode(self, content):
        try:
            with wave.open(io.BytesIO(content)) as file:
                values = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        except (wave.Error, EOFError) as error:
            raise UnusableFile("it is no WAV file") from error
        return Frame(values[:, None])

    def to_net(self, stored, dtype, channels_last=False):
        return stored.to(dtype) / 2**15

    def pictures(self, batch):
        return batch.unflatten(2, (8, -1))

    def write(self, sample, file):
        with wave.open(file, "wb") as out:
            out.setparams((1, 2, self.rate, 0, "NONE", ""))
            out.writeframes((sample * 2**15).round().clamp(-(2**15), 2**15 - 1).short().numpy().tobytes())


class Echo(gan_ddp.Task):
    def open_data(self, config, group, dataset):
        return open_crops(config, group, field=Sound((1, 64), rate=4000))

    def prepare(self, G, batch):
        return replace(batch, condition=batch.reals)

    def metrics(self, outputs, batch):
        return {"error": (outputs - batch.reals).abs().mean((1, 2))}


def build(resolution, channels, num_classes):
    G = nn.Conv1d(1, 1, 1)
    with torch.no_grad():
        G.weight.fill_(1), G.bias.zero_()
    return G, nn.Conv1d(1, 1, 8, 8)
