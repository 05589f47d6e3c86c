"""Sound files in and out, a block at a time. FFmpeg decodes and resamples."""

import hashlib
import wave
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np

from gan_ddp.data.limits import UnusableFile
from gan_ddp.errors import require_extra

# These have no header, so only their names tell FFmpeg what they are.
_HEADERLESS = {".g722": "g722", ".gsm": "gsm", ".sln": "sln"}
SOUND_SUFFIXES = (
    *(
        ".wav",
        ".flac",
        ".mp3",
        ".ogg",
        ".oga",
        ".opus",
        ".m4a",
        ".m4b",
        ".aac",
        ".aif",
        ".aiff",
        ".aifc",
        ".au",
        ".caf",
    ),
    *(".w64", ".wma", ".wv", ".ape", ".tta", ".mka", ".mp2", ".ac3", ".amr", ".spx", ".sph", ".voc", ".webm", ".mp4"),
    *(".mkv", ".mov", *_HEADERLESS),
)
_BLOCK = 2**16


class Recording:
    """A file's first sound track, as blocks of one channel at `rate`, with full scale at 1.

    Once they have been read, it knows the file's `own_rate`, and a `digest` of its sound that no tag or lossless
    format changes.
    """

    def __init__(self, file: BinaryIO, name: str, rate: int) -> None:
        require_extra("av", "audio", "Reading sound")
        self._file, self._format, self._rate = file, _HEADERLESS.get(PurePath(name).suffix.lower()), rate
        self.own_rate, self.digest = 0, hashlib.sha256()

    def __iter__(self) -> Iterator[np.ndarray]:
        import av

        try:
            # A playlist under a sound's name must not make FFmpeg open other files or addresses.
            options = {"protocol_whitelist": "none"}
            with av.open(self._file, "r", self._format, options, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise UnusableFile("it has no sound track")
                frames = container.decode(container.streams.audio[0])
                # Files that were joined may change their form midway.
                for (rate, *_), run in groupby(frames, lambda each: (each.rate, each.layout.name, each.format.name)):
                    self.own_rate = min(self.own_rate or rate, rate)
                    yield from _resampled(self._mono(run), rate, self._rate)
        except (av.FFmpegError, ValueError) as error:
            raise UnusableFile(
                f"it is damaged, or is no sound ({getattr(error, 'strerror', None) or error})"
            ) from error
        if not self.own_rate:
            raise UnusableFile("it holds no samples")

    def _mono(self, frames: Iterable[Any]) -> Iterator[np.ndarray]:
        for frame in _converted(frames, format="flt", frame_size=_BLOCK):
            block = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
            if not np.isfinite(block).all():
                raise UnusableFile("some of its samples are not finite")
            self.digest.update(block)
            yield block


def _resampled(blocks: Iterable[np.ndarray], rate: int, wanted: int) -> Iterable[np.ndarray]:
    import av

    def framed(block: np.ndarray) -> Any:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.rate = rate
        return frame

    return (each.to_ndarray()[0] for each in _converted(map(framed, blocks), rate=wanted))


def _converted(frames: Iterable[Any], **form: Any) -> Iterator[Any]:
    import av

    resampler = av.AudioResampler(**form)
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)


def write_wav(blocks: Iterable[np.ndarray], rate: int, file: BinaryIO) -> None:
    """One channel of 16 bits."""
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        for block in blocks:
            out.writeframes((np.nan_to_num(block) * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
