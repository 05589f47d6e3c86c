"""Small image files whose content a test can recognise after decoding."""

import io
import struct
import zlib
from pathlib import Path

from PIL import Image

from gan_ddp.config.schema import sides
from gan_ddp.data import fields, to_uint8


def encoded(colour, size=(12, 12), format="PNG", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, size, (colour,) * 3 if isinstance(colour, int) and mode == "RGB" else colour).save(
        buffer, format, **options
    )
    return buffer.getvalue()


def png(width, height, depth, colour_type, rows, transparent=None):
    """Pillow cannot write every kind of PNG that it meets."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparent) if transparent else b""
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + key + pixels + chunk(b"IEND", b"")


def write_files(folder: Path, files: dict) -> Path:
    """A number stands for a PNG of that grey."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = encoded(content) if isinstance(content, int) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def greys(data):
    return [int(image[0, 0, 0]) for image, _ in data]


def named(data):
    """Each image's grey, with the name of its class."""
    return {int(image[0, 0, 0]): data.class_names[label] for image, label in data}


def sides_of(samples):
    return samples["target"], samples["input"]


def read_image(path, resolution, channels, fit="crop", value_range=None):
    """As bytes, the way that a model which was trained so reads it."""
    field = fields.Image((channels, *sides(resolution)), value_range or {}, fit)
    return to_uint8(field.read(Path(path)))
