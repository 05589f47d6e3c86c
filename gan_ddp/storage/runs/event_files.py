"""TensorBoard's event files. Its fast loader ignores `purge_step`, so lost steps have to leave the files themselves."""

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def cut_after(folder: Path, step: int) -> dict[str, int]:
    """Cut each file at its first event past `step`, and return the last step of each tag that is left."""
    tags: dict[str, int] = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        kept = 0
        for event, end in _records(path):
            if event.step > step:
                break
            kept = end
            tags |= {value.tag: max(event.step, tags.get(value.tag, 0)) for value in event.summary.value}
        os.truncate(path, kept)
    return tags


def _records(path: Path) -> Iterator[tuple[Event, int]]:
    """Each whole event and where it ends. TensorBoard's reader sums every picture's bytes in Python, which is slow."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            if file.tell() + length + _CHECKSUM_BYTES > size:
                return
            try:
                event = Event.FromString(file.read(length))
            except DecodeError:
                return
            yield event, file.seek(_CHECKSUM_BYTES, os.SEEK_CUR)
