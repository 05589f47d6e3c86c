"""The one pass over a source: decode each image, set the unusable ones aside, and fingerprint the rest."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from gan_ddp import console
from gan_ddp.data.fields import Field, Frame
from gan_ddp.data.history import key_of
from gan_ddp.data.images.decoding import RawImage, UnusableFile
from gan_ddp.data.images.deep_files import content_of, open_deep
from gan_ddp.data.limits import large_images_in_turn, memory_for
from gan_ddp.data.sources.source import Source
from gan_ddp.data.store.index import RECORD, Index
from gan_ddp.distributed.world import usable_cores
from gan_ddp.errors import UserError, list_some

_CHUNK, _CHUNK_BYTES = 32, 2**24


class Preparation(Protocol):
    """How a source's items are decoded for the store: a frozen dataclass, such as a `Framing` or a `Field`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    suffixes: ClassVar[tuple[str, ...]]

    def settled(self, examples: Iterable[RawImage]) -> Self:
        """With whatever it judges from a few items."""

    def decode(self, raw: Any) -> Frame: ...

    def identity(self) -> tuple[Any, ...]:
        """For the fingerprint."""


class _Item(NamedTuple):
    frame: Frame
    digest: np.ndarray
    content: int
    is_blank: bool


_Outcome = _Item | str | None  # Or why there is none, or a wait for the scale.
_Scaler = Callable[[Any, str], RawImage | None]


def decoding_threads() -> int:
    """Pillow releases the interpreter lock, and threads, unlike forks, are safe beside gloo and CUDA."""
    return min(usable_cores(), 16)


def scan(source: Source, preparation: Preparation, keep: Callable[[Frame], int], largest_chunk: int = _CHUNK) -> Index:
    """Decode a source in parallel. `keep` gets each usable item on the calling thread, and says where it put it."""
    records, class_names = np.zeros(len(source), RECORD), source.labels.class_names

    def take(row: int, item: _Item) -> None:
        frame, label = item.frame, source.labels.indices[row] if class_names else 0
        if frame.values.ndim > 4:
            raise UserError(
                f"'{source.name(row)}' has {frame.values.ndim} axes. At most 4 are stored, with the channels."
            )
        shape, size = (*frame.values.shape, 0, 0, 0)[:4], (*frame.size, 0, 0)[:2]
        flags = frame.is_grey, frame.is_cut_out, item.is_blank, frame.values.dtype != np.uint8
        records[row] = keep(frame), shape, size, item.digest, item.content, label, *flags

    faults = _decode_each(source, preparation, take, largest_chunk)
    usable = np.delete(records[["digest", "label"]], list(faults))
    # The raw input is hashed, not the values, so that nodes with different image libraries still agree.
    content = repr((*preparation.identity(), class_names)) + (source.scale.identity() if source.scale else "")
    content += "deep" * bool(source.scale and records["is_deep"].any())
    digest = hashlib.sha256(content.encode() + usable["digest"].tobytes() + usable["label"].astype(np.int64).tobytes())
    return Index(
        records,
        dict(sorted(faults.items())),
        digest.hexdigest()[:32],
        class_names,
        source.value_ranges,
        list(source.other_splits),
        [*source.notes, *source.label_notes],
        list(source.statements),
        source.clips,
        source.axes,
    )


def decoded(preparation: Preparation, raw: RawImage, name: str) -> Frame:
    return preparation.decode_file(raw, name) if isinstance(preparation, Field) else preparation.decode(raw)


def digest_of(raw: RawImage) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(raw if isinstance(raw, bytes) else raw.tobytes()).digest(), np.uint8, 8)


def _decode_each(
    source: Source, preparation: Preparation, keep: Callable[[int, _Item], object], largest_chunk: int
) -> dict[int, str]:
    """Returns "name: reason" for the items that are unusable."""
    faults, noun = dict[int, str](), getattr(preparation, "noun", Field.noun)

    def go_through(order: Sequence[int], in_levels: _Scaler, doing: str) -> list[int]:
        def decode(raw: RawImage, name: str) -> _Item | None:
            opened = open_deep(raw) if source.scale else raw
            if (levels := in_levels(opened, name)) is None:
                return None
            frame = decoded(preparation, levels, name)
            content = key_of(content_of(opened) if source.scale else raw) if frame.key is None else frame.key
            return _Item(frame, digest_of(raw), content, bool((frame.values[::4] == frame.values.flat[0]).all()))

        waiting = []
        with console.progress(doing, len(order)) as task:
            for index, outcome in _decode_all(source, order, decode, largest_chunk):
                if outcome is None:
                    waiting.append(index)
                elif isinstance(outcome, str):
                    faults[index] = f"{source.name(index)}: {outcome}"
                    _stop_if_many(faults, len(source), noun)
                else:
                    keep(index, outcome)
                task.advance()
        return waiting

    scale, order = source.scale, range(len(source)) if source.stream_order is None else source.stream_order
    waiting = go_through(order, scale.measure if scale else lambda raw, _: raw, f"Preparing {noun}s")
    if scale is not None:
        source.notes = [*source.notes, *scale.settle()]
        if waiting:
            go_through(waiting, lambda raw, _: scale(raw), "Scaling images")
    return faults


def _stop_if_many(faults: dict[int, str], total: int, noun: str) -> None:
    tolerated = max(total // 10, min(total // 2, 10), 2)
    if len(faults) > tolerated or len(faults) == total:
        verdict = f"No usable {noun} is left of {total:,}"
        if len(faults) < total:
            verdict = f"Too many {noun}s are damaged or unusable (at least {len(faults):,} of {total:,})"
        listed = list_some([faults[index] for index in sorted(faults)], 10)
        raise UserError(f"{verdict}. Repair or remove them:{listed}")


def _decode_all(
    source: Source, order: Sequence[int], decode: Callable[[RawImage, str], _Item | None], largest_chunk: int
) -> Iterator[tuple[int, _Outcome]]:
    """Only a few chunks are in flight at once, so memory does not grow with the source."""

    def read(index: int) -> RawImage | str:
        if not source.has_label(index):
            mend = "data.condition needs its row" if source.condition else "data.args.labels=false ignores labels"
            return f"it has no label ({mend})"
        try:
            return source.read(index)
        except UnusableFile as error:
            return str(error)

    def convert(index: int, raw: RawImage | str | None) -> tuple[int, _Outcome]:
        try:
            with memory_for(name := source.name(index)), large_images_in_turn():
                raw = read(index) if raw is None else raw
                return index, raw if isinstance(raw, str) else decode(raw, name)
        except UnusableFile as error:
            return index, str(error)
        except Exception as error:  # A user's `decode` may raise anything.
            error.add_note(f"This happened while '{source.name(index)}' was decoded.")
            raise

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
    pending: deque[Future[list[tuple[int, _Outcome]]]] = deque()
    with ThreadPoolExecutor(threads, "decode") as pool:
        for chunk in chunks(max(1, min(largest_chunk, len(order) // (4 * threads)))):
            pending.append(pool.submit(list, starmap(convert, chunk)))  # Lazy until the pool runs it.
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
