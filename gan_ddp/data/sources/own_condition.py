"""`data.condition` over a user's own items: the keys of a dict, or the entries of the vector in `(x, vector)`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.data.cells.columns import BadValue, Cells, read_condition
from gan_ddp.data.cells.values import column_key
from gan_ddp.data.fields import Vector
from gan_ddp.errors import UserError


class OwnCondition:
    """All items are read once for the scale. A batch takes its values from its own items, which may be drawn anew."""

    def __init__(self, dataset: Any, title: str, names: Sequence[str], are_pairs: bool) -> None:
        self._title, self._keys, self._label_at = title, [*map(column_key, names)], 1 + are_pairs
        offered, rows = self._cells(dataset[0], 0), []
        if offered.keys() >= set(self._keys):  # Or the mistake would be named only after all that reading.
            with console.progress("Reading labels", len(dataset)) as task:
                for index in range(len(dataset)):
                    cells = self._cells(dataset[index], index)
                    rows.append({key: cells.get(key) for key in self._keys})
                    task.advance()
        columns = {key: partial(Cells, [row.get(key) for row in rows], self._place) for key in offered}
        self.field = Vector.fitted(*read_condition(names, columns))

    def read(self, item: Any, index: int) -> Tensor:
        cells, values = self._cells(item, index), []
        for key, column in zip(self._keys, self.field.columns, strict=True):
            try:
                values.append(column.read(cells.get(key)))
            except BadValue as fault:
                raise UserError(f"{self._place(index)}: '{column.name}' {fault}. Correct it.") from None
        return torch.from_numpy(np.concatenate(values))

    def _cells(self, item: Any, index: int) -> dict[str, Any]:
        if isinstance(item, tuple | list) and len(item) > self._label_at:
            item = item[self._label_at]
            if not isinstance(item, Mapping):
                return self._entries(item, index)
        if not isinstance(item, Mapping):
            raise UserError(f"{self._place(index)} has no label. Yield (x, vector), or a dict with the columns.")
        return {column_key(str(key)): cell for key, cell in item.items()}

    def _entries(self, label: Any, index: int) -> dict[str, Any]:
        """One name is that of the whole label."""
        entries = [label] if len(self._keys) == 1 or not np.iterable(label) else list(label)
        if len(entries) != len(self._keys):
            raise UserError(
                f"{self._place(index)} has {len(entries):,} value(s), and data.condition names {len(self._keys):,}. "
                "Give a name for each, or one for them all."
            )
        return dict(zip(self._keys, entries, strict=True))

    def _place(self, index: int) -> str:
        return f"Item {index} of '{self._title}'"
