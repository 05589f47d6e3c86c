"""Measurements and tags as a sample's label: a vector, in the data's own units."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor

from gan_ddp import console
from gan_ddp.data.cells.columns import BadValue, Column
from gan_ddp.data.cells.values import column_key
from gan_ddp.data.fields.label import Label
from gan_ddp.data.images.axes import read_array
from gan_ddp.data.limits import UnusableFile, read_file
from gan_ddp.errors import UserError, listing, suggest

_MOST_ROWS, _FEWEST_ROWS, _MOST_KEPT_NUMBERS = 1024, 64, 2**16
Values = tuple[FiniteFloat, ...]  # One for each of a vector's `names`.


@dataclass(frozen=True)
class Vector(Label):
    """The nets subtract `mean` and divide by `scale` themselves, so whoever calls them keeps to the data's units."""

    columns: tuple[Column, ...] = ()
    mean: Values = ()
    scale: Values = ()
    lowest: Values = ()
    highest: Values = ()
    rows: tuple[Values, ...] = ()  # Some of the data's, in random order, for samples that are given no values.

    kind = "vector"

    def __post_init__(self) -> None:
        parts = self.names, self.mean, self.scale, self.lowest, self.highest, *self.rows
        if not self.rows or {*map(len, parts)} != {sum(len(column.entries) for column in self.columns)}:
            raise ValueError("the condition's parts differ in length")

    @classmethod
    def fitted(cls, columns: Sequence[Column], values: np.ndarray) -> Self:
        """Each column gets the same share of a variance of 1, so that an age is not lost beside an embedding."""
        mean, deviation = values.mean(0, np.float64), values.std(0, np.float64)
        varies = deviation > 1e-6 * abs(mean)
        scales = []
        for column, place in zip(columns, _places(columns), strict=True):
            # A rare tag would be huge by its own deviation, so tags share one.
            scale = np.hypot.reduce(deviation[place]) if column.tags else deviation[place] * varies[place].sum() ** 0.5
            scales.append(np.where(varies[place], scale * len(columns) ** 0.5, np.maximum(abs(mean[place]), 1)))
        count = np.clip(_MOST_KEPT_NUMBERS // values.shape[1], _FEWEST_ROWS, _MOST_ROWS)
        rows = values[np.random.RandomState(0).permutation(len(values))[:count]]
        names = tuple(entry for column in columns for entry in column.entries)
        return cls(
            (len(names),),
            names=names,
            columns=tuple(columns),
            mean=_listed(mean),
            scale=_listed(np.concatenate(scales)),
            lowest=_listed(values.min(0)),
            highest=_listed(values.max(0)),
            rows=tuple(map(_listed, rows)),
        )

    def to_net(self, stored: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        return stored.to(dtype)

    def in_turn(self, numbers: Tensor) -> Tensor:
        return torch.tensor([self.rows[number % len(self.rows)] for number in numbers.tolist()], device="cpu")

    def taken_from(self, other: "Vector", values: Tensor) -> Tensor:
        """The `values` of other data, which may lack some of these tags, and have more."""
        theirs = {name.casefold(): at for at, name in enumerate(other.names)}
        for column, twin in zip(self.columns, other.columns, strict=True):
            if (column.length, not column.tags) != (twin.length, not twin.tags):
                raise UserError(f"The column '{column.name}' holds another kind of values than in the training data.")
        return torch.nn.functional.pad(values, (0, 1))[:, [theirs.get(name.casefold(), -1) for name in self.names]]

    def choose(self, wanted: Mapping[str, Any]) -> dict[int, float]:
        """By their places in the vector, the values that a user gives for columns, or for entries such as `pose[0]`."""
        known = {column_key(each.name): (each, at.start) for each, at in zip(self.columns, _places(self.columns))}  # noqa: B905
        chosen: dict[int, float] = {}
        for name, value in wanted.items():
            if re.search(r"\[\d+]$", name) and name in self.names:
                column, start = Column(name), self.names.index(name)
            elif column_key(name) in known:
                column, start = known[column_key(name)]
            else:
                raise UserError(f"The condition has no '{name}'. {suggest(name, [each.name for each in self.columns])}")
            if isinstance(value, str | Path) and str(value).endswith(".npy"):  # An embedding is too long to type.
                value = _read_npy(Path(value))
            try:
                chosen |= dict(enumerate(column.read(value).tolist(), start))
            except BadValue as fault:
                raise UserError(f"The condition '{name}' {fault}.".replace("?.", "?")) from None
        if beyond := [at for at, value in chosen.items() if not self.lowest[at] <= value <= self.highest[at]]:
            ranges = [f"{self.names[at]} from {self.lowest[at]:g} to {self.highest[at]:g}" for at in beyond]
            console.warn(f"The model has seen only {listing(ranges)}, so it may not follow what you ask for.")
        return chosen

    @property
    def summary(self) -> str:
        def described(column: Column, at: int) -> str:
            if column.tags:
                return f"{column.name} (tags: {listing(column.tags[:6])}{', ...' * (len(column.tags) > 6)})"
            ends = f"{self.lowest[at]:.6g} to {self.highest[at]:.6g} {column.unit}".strip()
            return f"{column.name} ({ends if column.length == 1 else f'{column.length:,} numbers'})"

        return listing(
            [described(each, at.start) for each, at in zip(self.columns, _places(self.columns), strict=True)]
        )


def _read_npy(path: Path) -> np.ndarray:
    try:
        return read_array(read_file(path.expanduser()))
    except (OSError, UnusableFile) as error:
        raise UserError(f"Cannot read the condition in '{path}': {error}. Save it with numpy.save.") from error


def _places(columns: Sequence[Column]) -> list[slice]:
    ends = np.cumsum([len(column.entries) for column in columns]).tolist()
    return list(map(slice, [0, *ends], ends))


def _listed(values: np.ndarray) -> Values:
    return tuple(values.astype(np.float32).tolist())
