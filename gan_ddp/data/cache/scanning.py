"""The one pass over a source: decode each image, set the unusable ones aside, and fingerprint the rest."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import starmap
from typing import TypeVar

import numpy as np

from gan_ddp import console
from gan_ddp.data.decoding import ImageFormat, RawImage, UnusableImage, decode_with_size, note_enlarging
from gan_ddp.data.depth.scale import Ranges, stated
from gan_ddp.data.limits import large_images_in_turn, memory_for
from gan_ddp.data.source import NO_LABEL, Source
from gan_ddp.distributed.world import usable_cores
from gan_ddp.errors import UserError, printable

_CHUNK, _CHUNK_BYTES = 32, 2**24
T = TypeVar("T")


@dataclass(frozen=True)
class Inventory:
    """What a scan found."""

    image_format: ImageFormat
    source_channels: int
    class_names: list[str]
    fingerprint: str
    skipped: list[str]  # "name: reason"
    notes: list[str]
    rows: np.ndarray  # The source's index of each usable image.
    labels: np.ndarray
    digests: np.ndarray | None  # Of each raw image, by the source's index.
    value_ranges: Ranges = field(default_factory=dict)
    statements: list[str] = field(default_factory=list)


def decoding_threads() -> int:
    """Pillow releases the interpreter lock, and threads, unlike forks, are safe beside gloo and CUDA."""
    return min(usable_cores(), 16)


def scan(source: Source, target: ImageFormat, keep: Callable[[int, np.ndarray], object] | None = None) -> Inventory:
    """Decode a source in parallel, and hand each usable image with its index to `keep`, on the calling thread."""
    sizes = np.zeros((len(source), 2), np.int32)

    def take(index: int, decoded: tuple[np.ndarray, tuple[int, int]]) -> None:
        pixels, sizes[index] = decoded
        if keep is not None:
            keep(index, pixels)

    digests, faults = decode_each(source, lambda raw: decode_with_size(raw, target), take)
    rows = np.delete(np.arange(len(source)), list(faults))
    class_names = source.labels.class_names
    labels = source.labels.indices[rows] if class_names else np.zeros(len(rows), np.int64)
    # The raw input is hashed, not the pixels, so that nodes with different image libraries still agree.
    content = repr((target.resolution, target.channels, target.fit, class_names)).encode()
    content += source.scale.identity().encode() if source.scale else b""
    fingerprint = hashlib.sha256(content + digests[rows].tobytes() + labels.tobytes()).hexdigest()[:32]
    skipped = [faults[index] for index in sorted(faults)]
    notes = [*source.notes, *note_enlarging(sizes[rows], target.resolution, target.fit)]
    found = rows, labels, digests, source.value_ranges, list(source.statements)
    return Inventory(target, source.channels, class_names, fingerprint, skipped, notes, *found)


def digest_of(raw: RawImage) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(raw if isinstance(raw, bytes) else raw.tobytes()).digest(), np.uint8, 8)


def decode_each(
    source: Source,
    decoder: Callable[[RawImage], T],
    keep: Callable[[int, T], object] | None,
    largest_chunk: int = _CHUNK,
) -> tuple[np.ndarray, dict[int, str]]:
    """A digest of each raw image, and "name: reason" for those that are unusable."""
    digests = np.zeros((len(source), 8), np.uint8)
    faults: dict[int, str] = {}

    def go_through(order: Sequence[int], in_bytes: _Scaler, doing: str) -> list[int]:
        waiting = []
        with console.progress(doing, len(order)) as task:
            for index, outcome in _decode_all(source, order, in_bytes, decoder, largest_chunk):
                if outcome is None:
                    waiting.append(index)
                elif isinstance(outcome, str):
                    faults[index] = f"{source.name(index)}: {outcome}"
                    _stop_if_many(faults, len(source))
                else:
                    pixels, digests[index] = outcome
                    if keep is not None:
                        keep(index, pixels)
                task.advance()
        return waiting

    scale, order = source.scale, range(len(source)) if source.stream_order is None else source.stream_order
    waiting = go_through(order, scale.measure if scale else lambda raw, _: raw, "Preparing images")
    if scale is not None:
        source.notes = [*source.notes, *scale.settle()]
        if waiting:
            go_through(waiting, lambda raw, _: scale(raw), "Scaling images")
    return digests, faults


def _stop_if_many(faults: dict[int, str], total: int) -> None:
    tolerated = max(total // 10, min(total // 2, 10), 2)
    if len(faults) > tolerated or len(faults) == total:
        verdict = f"No usable image is left of {total:,}"
        if len(faults) < total:
            verdict = f"Too many images are damaged or unusable (at least {len(faults):,} of {total:,})"
        listed = list_some([faults[index] for index in sorted(faults)], 10)
        raise UserError(f"{verdict}. Repair or remove them:{listed}")


def list_some(lines: Sequence[str], limit: int) -> str:
    more = [f"and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return "".join(f"\n  {printable(line, one_line=True)}" for line in [*lines[:limit], *more])


def warn_of_skipped(skipped: Sequence[str], rest: str = "") -> None:
    if skipped:
        console.warn(f"Skipped {len(skipped):,} unusable image(s):{list_some(skipped, 20)}{rest}")


def state_scale(ranges: Ranges, key: str = "data.value_range") -> None:
    if ranges:
        console.say(f"Scale    {stated(ranges, key)}")


_Outcome = tuple[T, np.ndarray] | str | None  # Pixels and a digest; why there are none; or a wait for the scale.
_Scaler = Callable[[RawImage, str], RawImage | None]


def _decode_all(
    source: Source, order: Sequence[int], in_bytes: _Scaler, decoder: Callable[[RawImage], T], largest_chunk: int
) -> Iterator[tuple[int, _Outcome[T]]]:
    """Only a few chunks are in flight at once, so memory does not grow with the source."""

    def read(index: int) -> RawImage | str:
        if source.labels.class_names and source.labels.indices[index] == NO_LABEL:
            return "it has no label (data.args.labels=false ignores labels)"
        try:
            return source.read(index)
        except UnusableImage as error:
            return str(error)

    def convert(index: int, raw: RawImage | str | None) -> tuple[int, _Outcome[T]]:
        if isinstance(raw := read(index) if raw is None else raw, str):
            return index, raw
        try:
            with memory_for(name := source.name(index)), large_images_in_turn():
                if (image := in_bytes(raw, name)) is None:
                    return index, None
                return index, (decoder(image), digest_of(raw))
        except UnusableImage as error:
            return index, str(error)

    def chunks(size: int) -> Iterator[list[tuple[int, RawImage | str | None]]]:
        """A stream is read here, in order. Other sources are read by the threads."""
        chunk, held = [], 0
        for index in order:
            chunk.append((index, raw := None if source.stream_order is None else read(index)))
            held += len(raw) if isinstance(raw, bytes) else 0
            if len(chunk) == size or held > _CHUNK_BYTES:
                yield chunk
                chunk, held = [], 0
        yield chunk

    threads = decoding_threads()
    pending: deque[Future[list[tuple[int, _Outcome[T]]]]] = deque()
    with ThreadPoolExecutor(threads, "decode") as pool:
        for chunk in chunks(max(1, min(largest_chunk, len(order) // (4 * threads)))):
            pending.append(pool.submit(list, starmap(convert, chunk)))  # Lazy until the pool runs it.
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
