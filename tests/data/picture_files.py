"""Small image files whose content a test can recognise after decoding."""

import io
from pathlib import Path

from PIL import Image


def encoded(colour, size=(12, 12), format="PNG", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, size, (colour,) * 3 if isinstance(colour, int) and mode == "RGB" else colour).save(
        buffer, format, **options
    )
    return buffer.getvalue()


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
