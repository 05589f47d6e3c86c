"""Made-up speech, and files of it in any format."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from gan_ddp.data.sound.files import write_wav

TINY_MEL = {"fft": 64, "hop": 16, "bands": 8, "high": None}


def voice(seconds, rate, seed=0):
    """A few harmonics that swell and fade, all below 2 kHz. It is the same sound at any rate."""
    time, draws = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    pitch, swell = draws.uniform(150, 300), 0.6 + 0.4 * np.sin(draws.uniform(5, 20) * time)
    return (swell * sum(0.2 / k * np.sin(2 * np.pi * k * pitch * time) for k in range(1, 7))).astype(np.float32)


def save(path, samples, rate, codec=None):
    """`samples` are of one channel, or channels x samples. Without a `codec`, it is a WAV file of 16 bits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec is None:
        with path.open("wb") as file:
            write_wav([samples], rate, file)
        return path
    import av

    planes = np.atleast_2d(samples).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(planes)]
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(planes.T.reshape(1, -1).copy(), "flt", layout)
        frame.rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def speech():
    """A folder of twelve clips at 8 kHz, which the first process to ask for it writes."""
    folder = Path(os.environ["GAN_DDP_CACHE"]) / "speech"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        for number in range(12):
            noise = np.random.default_rng(number).normal(0, 0.01, 200 * (1 + number))
            save(draft / f"{number}.wav", voice((1 + number) / 40, 8000, number) + noise, 8000)
        with suppress(OSError):
            draft.rename(folder)
    return folder
