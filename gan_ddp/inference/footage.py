"""A video through a function of its frames, one at a time. Its sound, timing and colour tags stay as they are."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gan_ddp import console
from gan_ddp.data.images.samples import DeepImage
from gan_ddp.data.limits import UnusableFile
from gan_ddp.errors import require_extra
from gan_ddp.inference.video import QUALITY

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv")
# A playlist under such a name could make FFmpeg open anything.
_READING = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv", "protocol_whitelist": "file"}
_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
# By channels and bytes a sample: the pixel format of an array, and one that FFV1 stores it in.
_FORMATS = {
    (1, 1): ("gray", "gray"),
    (1, 2): ("gray16le", "gray16le"),
    (3, 1): ("rgb24", "bgr0"),
    (3, 2): ("rgb48le", "gbrp16le"),
    (4, 1): ("rgba", "bgra"),
    (4, 2): ("rgba64le", "gbrap16le"),
}
_RGB, _BT709, _UNSPECIFIED, _BT601, _SMPTE170M = 0, 1, 2, 5, 6  # FFmpeg's numbers for colour matrices.
_TALLEST_SD = 576


class Footage:
    """Making one tries the first frame, whose result decides the format."""

    def __init__(self, path: Path, change: Callable[[DeepImage], DeepImage]) -> None:
        require_extra("av", "video", "Reading video")
        self._path, self._change = path, change
        with self._opened() as source:
            video = source.streams.best("video")
            if video is None or (first := next(source.decode(video), None)) is None:
                raise UnusableFile("it holds no frames")
            given, result = _pixels(first), self._result(first)
            is_same_kind = (given.shape[2], given.dtype) == (result.shape[2], result.dtype)
            codec = video.codec_context.codec
            is_lossless = (
                (codec.lossless and not codec.lossy) or result.shape[2] == 4 or result.itemsize > given.itemsize
            )
        self._codec, self._size, self._first = "ffv1" if is_lossless else "libx264", result.shape[:2], first
        self._format = self._pixel_format(first.format.name if is_same_kind else None, result)
        own = path.suffix.lower().replace(".m4v", ".mp4")
        self.suffix = own if own in _CONTAINERS and not is_lossless else ".mkv"

    def write(self, file: BinaryIO) -> None:
        import av

        options = {} if self.suffix == ".mkv" else {"movflags": "faststart"}
        with self._opened() as source, av.open(f"file:{file.name}", "w", _CONTAINERS[self.suffix], options) as out:
            video = source.streams.best("video")
            stream, copies = self._add_video(out, video), {}
            out.metadata.update(source.metadata)
            for other in (*source.streams.audio, *source.streams.subtitles):
                if other.type == "audio" or (other.codec_context and other.name in out.supported_codecs):
                    copies[other.index] = out.add_stream_from_template(other, opaque=True)
                    copies[other.index].metadata.update(other.metadata)
                else:
                    console.warn(f"A track of subtitles of {self._path} does not fit a {self.suffix}, and is left out.")
            with console.progress(f"Frames of {self._path.name}", video.frames or _frames_in(source, video)) as task:
                for each in _from_zero(source, video, copies):
                    if isinstance(each, av.Packet):
                        each.stream = copies[each.stream.index]
                        out.mux(each)
                    else:
                        out.mux(stream.encode(self._changed(each, stream)))
                        task.advance()
            out.mux(stream.encode())

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import av

        try:
            with av.open(f"file:{self._path}", options=_READING, metadata_errors="replace") as source:
                yield source
        except av.FFmpegError as error:
            if isinstance(error, OSError) and str(self._path) not in str(error.filename):  # The disk may be full.
                raise
            raise UnusableFile(f"it is damaged, or no video in a known format ({error.strerror})") from error

    def _result(self, frame: Any) -> np.ndarray:
        page = self._change(DeepImage.of_pixels(_pixels(frame), {}))
        pixels = page.samples
        if page.alpha is not None:
            pixels = np.dstack([np.broadcast_to(pixels, (*pixels.shape[:2], 3)), page.alpha])
        if pixels.dtype.kind != "u" or (pixels.shape[2], pixels.itemsize) not in _FORMATS or page.info.get("axes"):
            raise UnusableFile("the model's results are measurements, which no video holds")
        return pixels

    def _pixel_format(self, own: str | None, result: np.ndarray) -> str:
        import av

        is_odd = any(side % 2 for side in self._size)  # Halved colours need even sides.
        known = {each.name for each in av.Codec(self._codec, "w").video_formats or ()}
        if self._codec == "ffv1":
            return own if own in known and own else _FORMATS[result.shape[2], result.itemsize][1]
        if own in known and own and not is_odd:
            return own
        return ("yuv444p" if is_odd else "yuv420p") + "10le" * (result.itemsize > 1)

    def _add_video(self, out: Any, video: Any) -> Any:
        import av

        first = self._first
        stream = out.add_stream(self._codec, video.guessed_rate, {"crf": QUALITY} if self._codec == "libx264" else {})
        stream.metadata.update({key: text for key, text in video.metadata.items() if key in ("language", "title")})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *self._size, self._format
        codec.time_base = stream.time_base = video.time_base
        if aspect := video.sample_aspect_ratio:
            codec.sample_aspect_ratio = 1 / aspect if first.rotation % 180 else aspect
        codec.color_primaries, codec.color_trc = first.color_primaries, first.color_trc
        codec.colorspace = _RGB if av.VideoFormat(self._format).is_rgb else _matrix(first)
        codec.color_range = (
            first.color_range if self._format == first.format.name else av.video.reformatter.ColorRange.MPEG
        )
        return stream

    def _changed(self, frame: Any, stream: Any) -> Any:
        import av

        pixels, codec = np.ascontiguousarray(self._result(frame)), stream.codec_context
        packed = _FORMATS[pixels.shape[2], pixels.itemsize][0]
        result = av.VideoFrame.from_ndarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels, packed)
        result = _converted(result, self._format, _matrix(self._first), codec.color_range, codec.width, codec.height)
        result.pts, result.time_base, result.duration = frame.pts, frame.time_base, frame.duration
        return result


def _from_zero(source: Any, video: Any, copied: Container[int]) -> Iterator[Any]:
    """The video's frames and the packets of the `copied` streams. A broadcast's clock does not start at zero."""
    start, earliest = Fraction(max(source.start_time or 0, 0), 10**6), None
    for packet in source.demux():
        shift = round(start / (packet.stream.time_base or 1))
        if packet.stream.index == video.index:
            for frame in packet.decode():  # AVI has no times for frames that are stored out of order.
                times = [time - shift for time in [frame.best_effort_timestamp] if time is not None]
                frame.pts = max([*times, *([] if earliest is None else [earliest])], default=0)
                earliest = frame.pts + (1 if times else frame.duration or 1)
                yield frame
        elif packet.stream.index in copied and packet.size:
            packet.pts, packet.dts = (None if time is None else time - shift for time in (packet.pts, packet.dts))
            yield packet


def _frames_in(source: Any, video: Any) -> int:
    return max(round((source.duration or 0) / 1e6 * (video.guessed_rate or 25)), 1)


def _matrix(frame: Any) -> int:
    """Players guess an untagged one from the frame's size, which may be about to change."""
    if frame.colorspace in (_RGB, _UNSPECIFIED):
        return _BT601 if frame.height <= _TALLEST_SD and frame.width < 1280 else _BT709
    return int(frame.colorspace)


def _pixels(frame: Any) -> np.ndarray:
    """Upright."""
    parts = frame.format.components
    channels = 4 if any(each.is_alpha for each in parts) else 1 if frame.format.name.startswith("gray") else 3
    packed = _FORMATS[channels, 1 + (parts[0].bits > 8)][0]
    pixels = _converted(frame, packed, _matrix(frame)).to_ndarray()
    return np.rot90(np.atleast_3d(pixels), frame.rotation // 90)


def _converted(frame: Any, pixel_format: str, matrix: int, span: int | None = None, *size: int) -> Any:
    from av.video.reformatter import Interpolation

    matrix = _BT601 if matrix == _SMPTE170M else matrix
    exact = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    spans = {"src_color_range": frame.color_range, "dst_color_range": span}
    return frame.reformat(
        *size, format=pixel_format, src_colorspace=matrix, dst_colorspace=matrix, interpolation=exact, **spans
    )
