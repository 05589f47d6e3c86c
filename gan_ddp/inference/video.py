"""Frames to a file: MP4 as they come, GIF and WebP all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from gan_ddp.errors import UserError, first_line, require_extra
from gan_ddp.inference.output import output_file
from gan_ddp.inference.sheets import require_room

_MOST_FRAMES = 1_000_000
_MOST_FPS = {".mp4": 240, ".gif": 50, ".webp": 50}  # Browsers slow down GIFs that are any faster.
_LONGEST_SIDE = 8192
QUALITY = "17"  # x264's constant rate factor, at about which the eye sees no loss.


@dataclass(frozen=True)
class Video:
    """A file to be. Making one checks that it can be written."""

    path: Path
    frames: int
    fps: int
    height: int
    width: int

    def __post_init__(self) -> None:
        most = _MOST_FPS.get(self._suffix, _MOST_FPS[".mp4"])
        if not 1 <= self.fps <= most:
            raise UserError(f"--fps is {self.fps}. Give 1 to {most}.")
        if self.frames > _MOST_FRAMES:
            raise UserError(f"That is {self.frames:,} frames, and the limit is {_MOST_FRAMES:,}. Give fewer --frames.")
        if max(self.height, self.width) > _LONGEST_SIDE:
            raise UserError(f"Frames of {self.height}x{self.width} pass the limit of {_LONGEST_SIDE}. Lower --scale.")
        if self._suffix == ".mp4":
            require_extra("av", "video", "Writing MP4")
        elif self._suffix in _MOST_FPS:
            mend = f"A {self._suffix} is made in memory: write an .mp4, or give fewer --frames."
            require_room(self.frames, (self.height, self.width), mend)

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def write(self, pictures: Iterator[Image.Image]) -> None:
        frames = (picture.resize((self.width, self.height), Image.Resampling.NEAREST) for picture in pictures)
        with output_file(self.path, _MOST_FPS) as file:
            (self._stream if self._suffix == ".mp4" else self._gather)(frames, file)

    def _gather(self, frames: Iterator[Image.Image], file: BinaryIO) -> None:
        first, *rest = frames
        tick = 10 if self._suffix == ".gif" else 1  # In milliseconds. Each frame ends on the tick nearest to its time.
        ends = [tick * round(frame * 1000 / self.fps / tick) for frame in range(len(rest) + 2)]
        timing = {"duration": np.diff(ends).tolist(), "loop": 0}
        with self._encoding(RuntimeError):
            first.save(file, self._suffix[1:], save_all=True, append_images=rest, lossless=True, **timing)

    def _stream(self, frames: Iterator[Image.Image], file: BinaryIO) -> None:
        """H.264 in 4:2:0 with its index first, which is what every player and browser takes."""
        import av
        from av.video.reformatter import ColorRange, Colorspace

        padding = ((0, self.height % 2), (0, self.width % 2), (0, 0))  # 4:2:0 has no odd sides.
        # By name, as moving the index opens the file again. The prefix keeps a colon from naming a protocol.
        container = av.open(f"file:{file.name}", "w", "mp4", options={"movflags": "faststart"})
        with self._encoding(av.error.ExternalError), container:
            stream = container.add_stream("libx264", self.fps, {"crf": QUALITY})
            stream.height, stream.width = self.height + self.height % 2, self.width + self.width % 2
            stream.pix_fmt = "yuv420p"
            # Untagged, the colours would be guessed from the frame's size.
            codec = stream.codec_context
            codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = 1, 13  # Those of sRGB.
            for picture in frames:
                frame = av.VideoFrame.from_ndarray(np.pad(np.asarray(picture.convert("RGB")), padding, "edge"), "rgb24")
                frame = frame.reformat(
                    format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    @contextmanager
    def _encoding(self, failure: type[Exception]) -> Iterator[None]:
        """Neither encoder says so when it has run out of memory."""
        try:
            yield
        except failure as error:
            raise UserError(
                f"Cannot encode frames of {self.height}x{self.width} ({first_line(error)}). "
                "Lower --scale, or free some memory."
            ) from error
