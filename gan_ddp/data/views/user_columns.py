"""The targets or the inputs of a user's own data set, seen as a store is."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from gan_ddp.data.fields import Frame
from gan_ddp.data.fields.framing import Framing
from gan_ddp.data.images.decoding import UnusableFile
from gan_ddp.data.sources.user_data import UserData
from gan_ddp.errors import UserError

_EXAMPLES = 32


class UserItems:
    """Keeps the latest item, so that a pair is read once."""

    def __init__(self, data: UserData) -> None:
        self.data = data
        self._latest: dict[tuple[int, int], list[np.ndarray | Image.Image]] = {}

    def read(self, row: int, seed: int) -> list[np.ndarray | Image.Image]:
        if (row, seed) not in self._latest:
            self._latest = {(row, seed): self.data.unconverted(row, seed)}
        return self._latest[row, seed]


class UserColumn:
    """Reading everything could take hours, so sizes, colours and label maps are judged from evenly spread items."""

    uses_global_rng, is_slow = True, False
    notes: Sequence[str] = ()

    def __init__(self, items: UserItems, framing: Framing, of_inputs: bool = False) -> None:
        self._items, self._column = items, int(of_inputs)
        self.names = [f"item {row}" for row in range(len(items.data))]
        self.value_ranges = items.data.fields["input" if of_inputs else "target"].value_ranges
        self.faults: dict[int, str] = {}
        first = self._value(0, 0)
        self.floats = first if isinstance(first, np.ndarray) and first.dtype.kind == "f" else None
        if self.floats is not None and (self.floats.ndim != 3 or framing.half):
            raise UserError(
                f"'{items.data.name}' yields floats of shape {self.floats.shape}. "
                "Yield PIL or uint8 images, or floats of C x H x W with each of a pair on its own."
            )
        rows = np.linspace(0, len(self.names) - 1, min(len(self.names), _EXAMPLES)).astype(int).tolist()
        self.preparation = replace(framing, side=None, label_maps=False)
        if self.floats is None:
            self.preparation = framing.settled(self._value(row, row) for row in rows)
        self._sizes, self._all_grey = {}, True
        for row in rows:
            _, self._sizes[row], is_grey = self._frame(row, row)
            self._all_grey &= is_grey

    def size(self, row: int) -> tuple[int, ...] | None:
        return self._sizes.get(row)

    def channels(self, rows: Sequence[int]) -> int:
        return 1 if self._all_grey else 3

    def digest(self, rows: Sequence[int]) -> bytes:
        return repr((self._items.data.fingerprint, self._column, rows)).encode()

    def files(self, rows: Sequence[int]) -> dict[str, str]:
        return {}

    def read(self, row: int, seed: int) -> np.ndarray:
        return self._frame(row, seed).values

    def _value(self, row: int, seed: int) -> np.ndarray | Image.Image:
        return self._items.read(row, seed)[self._column]

    def _frame(self, row: int, seed: int) -> Frame:
        value = self._value(row, seed)
        if isinstance(value, np.ndarray) and self.floats is not None:
            return Frame(value.transpose(1, 2, 0), (value.shape[1], value.shape[2]), False)
        try:
            return self.preparation.decode(value)
        except UnusableFile as error:
            raise UserError(f"Cannot use item {row} of '{self._items.data.name}': {error}. Leave it out.") from error
