"""Waveforms, and their mel spectrograms."""

import io
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp import console
from gan_ddp.data.fields.field import Field, Frame, Sound
from gan_ddp.data.history import key_of
from gan_ddp.data.images.axes import read_array
from gan_ddp.data.limits import UnusableFile
from gan_ddp.data.sound.files import SOUND_SUFFIXES, Recording, write_wav
from gan_ddp.data.sound.mel import Mel, MelSpectrogram
from gan_ddp.data.sound.streaming import overlapped

_MOST_GAIN = 10 ** (30 / 20)  # Or a file of silence would become a file of noise.
_PIECE = 2**18  # Samples that `apply` makes at once.


@dataclass(frozen=True)
class Audio(Field):
    """One channel at `rate`, with full scale at 1."""

    rate: int = 22_050
    normalised: bool = False  # Whether each file is stored with its peak at full scale.

    kind, noun = "audio", "recording"
    suffixes = SOUND_SUFFIXES

    def decode(self, content: bytes) -> Frame:
        return self.decode_file(content, "")

    def decode_file(self, content: bytes, name: str) -> Frame:
        """By way of the disk, as an hour takes 300 MB and many files are decoded at once."""
        recording, peak = Recording(io.BytesIO(content), name, self.rate), 0.0
        with tempfile.TemporaryFile() as file:
            for block in recording:
                peak = max(peak, float(np.abs(block).max()))
                file.write(block.tobytes())
            if not file.tell():
                raise UnusableFile("it holds no samples")
            file.flush()
            values = np.asarray(np.memmap(file, np.float32))
        if self.normalised:
            values /= max(peak, 1 / _MOST_GAIN)
        return Frame(values[:, None], (recording.own_rate,), key=key_of(recording.digest.digest()))

    def crop(self, values: Any, corner: Iterable[int]) -> np.ndarray:
        """Silence follows a file that is too short."""
        return np.pad(cut := super().crop(values, corner), ((0, self.shape[1] - len(cut)), (0, 0)))

    def pictures(self, batch: Tensor) -> Tensor:
        """Spectrograms over the whole range of frequencies."""
        mel = Mel(self.rate, bands=128, hop=128, high=None)
        padded = F.pad(batch.float(), (0, max(mel.fft - batch.shape[-1], 0)))
        return _as_pictures(MelSpectrogram(mel)(padded), mel)

    def sound(self, sample: Tensor) -> Sound:
        return Sound(sample[0], self.rate)

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        self.write_pieces([sample], file)

    def write_pieces(self, pieces: Iterable[Tensor], file: BinaryIO) -> None:
        write_wav((piece[0].float().numpy(force=True) for piece in pieces), self.rate, file)

    def data_keys(self) -> dict[str, Any]:
        return {"sample_rate": self.rate, "segment": self.shape[1]}


@dataclass(frozen=True)
class Mels(Field):
    """Bands x frames under one convention. `apply` also makes them of sound files."""

    mel: Mel = Mel()  # noqa: RUF009 (it is frozen)

    kind, noun = "mel", "mel file"
    suffixes = (".npy",)

    @property
    def applies_to(self) -> tuple[str, ...]:
        return (*SOUND_SUFFIXES, *self.suffixes)

    def decode(self, content: bytes) -> Frame:
        return Frame(self._checked(read_array(content)).T.astype(np.float32))

    def pictures(self, batch: Tensor) -> Tensor:
        return _as_pictures(batch, self.mel)

    def results(self, path: Path, run: Callable[[Tensor], Tensor], reach: int) -> Iterator[Tensor]:
        mel, frames = self.mel, -(-_PIECE // self.mel.hop)
        if path.suffix.lower() in self.suffixes:
            mels = self._checked(_mapped(path))
            blocks = (mels[:, at : at + frames].astype(np.float32) for at in range(0, mels.shape[1], frames))
            yield from overlapped(run, map(torch.from_numpy, blocks), frames, reach + 1, mel.hop)
            return

        def rebuild(wave: Tensor) -> Tensor:
            return run(spectrogram(F.pad(wave, (0, mel.rounded_up(len(wave)) - len(wave)))))[:, : len(wave)]

        spectrogram, margin = MelSpectrogram(mel), reach * mel.hop + mel.rounded_up(0)
        with path.open("rb") as file:
            recording = Recording(file, path.name, mel.rate)
            yield from overlapped(rebuild, map(torch.tensor, recording), frames * mel.hop, margin)
        if recording.own_rate < mel.rate:
            console.warn(f"{path} has {recording.own_rate} Hz, below the model's {mel.rate}, so it will sound dull.")

    def _checked(self, mels: np.ndarray) -> np.ndarray:
        """As bands x frames. Some acoustic models save the frames first, or a batch of one."""
        mel, shape, mels = self.mel, mels.shape, mels[0] if mels.ndim == 3 and len(mels) == 1 else mels
        mels = mels.T if mels.ndim == 2 and len(mels) != mel.bands else mels
        if mels.ndim != 2 or len(mels) != mel.bands or mel.samples(mels.shape[1]) < 1 or mels.dtype.kind != "f":
            objection: str | None = f"it holds {mels.dtype} of shape {shape}, and no floats of {mel.bands} x frames"
        else:
            objection = mel.objection(mels)
        if objection:
            raise UnusableFile(f"{objection}. Make mels as G.mel does: {mel}")
        return mels


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError:
        raise
    except Exception as error:  # NumPy parses a header as Python.
        raise UnusableFile(f"it is no array of numbers ({error})") from error


def _as_pictures(mels: Tensor, mel: Mel) -> Tensor:
    """Low bands at the bottom, and 108 dB from black to white."""
    black = math.log(1e-5) + 4 * (mel.style == "vocos")
    return ((mels.flip(1)[:, None] - black) / 6.25 - 1).clamp(-1, 1)
