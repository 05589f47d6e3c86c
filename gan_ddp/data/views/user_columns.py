"""The targets or the inputs of a user's own data set, seen as a store is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gan_ddp.data.fields import Array, Field, Frame, Image
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.decoding import UnusableFile
from gan_ddp.data.images.levels import require_channels
from gan_ddp.data.images.own_items import Levels
from gan_ddp.data.sources.user_data import UserData
from gan_ddp.errors import UserError

_EXAMPLES = 32


class UserItems:
    """Keeps the latest item, so that a pair is read once."""

    def __init__(self, data: UserData) -> None:
        self.data = data
        self._latest: dict[tuple[int, int], list[Any]] = {}

    def read(self, row: int, seed: int) -> list[Any]:
        if (row, seed) not in self._latest:
            self._latest = {(row, seed): self.data.unconverted(row, seed)}
        return self._latest[row, seed]


class UserColumn:
    """Reading everything could take hours, so sizes, colours and label maps are judged from evenly spread items."""

    uses_global_rng, is_slow = True, False
    is_deep = False
    notes: Sequence[str] = ()

    def __init__(self, items: UserItems, framing: Framing, of_inputs: bool = False) -> None:
        self._items, self._column = items, int(of_inputs)
        self.names = [f"item {row}" for row in range(len(items.data))]
        self.value_ranges = items.data.fields["input" if of_inputs else "target"].value_ranges
        self.faults: dict[int, str] = {}
        first = items.read(0, 0)[self._column]
        self.floats = first if isinstance(first, np.ndarray) and first.dtype.kind == "f" else None
        if self.floats is not None and (self.floats.ndim not in (3, 4) or framing.half):
            raise UserError(
                f"'{items.data.name}' yields floats of shape {self.floats.shape}. "
                "Yield PIL or uint8 images, or floats of C x H x W or C x D x H x W, with each of a pair on its own."
            )
        rows = np.linspace(0, len(self.names) - 1, min(len(self.names), _EXAMPLES)).astype(int).tolist()
        self.preparation = replace(framing, side=None, label_maps=False)
        if self.floats is None:
            self.preparation = framing.settled(self._value(row, row) for row in rows)
        frames = {row: self._frame(row, row)._replace(values=np.empty(0)) for row in rows}
        self._sizes, self._examples = {row: frame.size for row, frame in frames.items()}, list(frames.values())

    def size(self, row: int) -> tuple[int, ...] | None:
        return self._sizes.get(row)

    def field(self, rows: Sequence[int], size: tuple[int, ...], channels: int | None = None) -> Field:
        if self.floats is not None:
            return Array((len(self.floats), *size), self.value_ranges)
        if channels:
            require_channels(channels, 0)
        _, sizes, are_grey, are_cut_out, _ = map(np.array, zip(*self._examples, strict=True))
        known = self.preparation.describe(sizes, are_cut_out)
        return Image((channels or (1 if are_grey.all() else 3), *size), self.value_ranges, **known)

    def depth(self, rows: Sequence[int]) -> tuple[int, ...]:
        return () if self.floats is None else self.floats.shape[1:-2]

    def content_keys(self, rows: Sequence[int], of_files: bool = False) -> np.ndarray:
        return self._items.data.content_keys()[0][rows]

    def are_blank(self, rows: Sequence[int]) -> np.ndarray:
        return np.zeros(len(rows), bool)

    def digest(self, rows: Sequence[int]) -> bytes:
        return repr((self._items.data.fingerprint, self._column, rows)).encode()

    def files(self, rows: Sequence[int]) -> dict[str, str]:
        return {}

    def read(self, row: int, seed: int) -> np.ndarray:
        return self._frame(row, seed).values

    def _value(self, row: int, seed: int) -> Any:
        return value.values if isinstance(value := self._items.read(row, seed)[self._column], Levels) else value

    def _frame(self, row: int, seed: int) -> Frame:
        value = self._value(row, seed)
        if self.floats is not None:
            return Frame(np.moveaxis(value, 0, -1), value.shape[-2:])
        try:
            return self.preparation.decode(value)
        except UnusableFile as error:
            raise UserError(f"Cannot use item {row} of '{self._items.data.name}': {error}. Leave it out.") from error
