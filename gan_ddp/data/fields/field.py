"""What a kind of field knows: the whole way from a file to a net's tensor, and back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import PositiveInt, TypeAdapter
from torch import Tensor

from gan_ddp.data.limits import UnusableFile, memory_for, read_file
from gan_ddp.errors import UserError

Opener = Callable[[str], AbstractContextManager[BinaryIO]]  # Opens a file of that name for writing.
KINDS: dict[str, type["Field"]] = {}


class Frame(NamedTuple):
    """One decoded file."""

    values: np.ndarray  # Of any length along its first axes, with the channels last.
    size: tuple[int, ...] = ()  # Of an image before it was resized, or a sound's rate before it was resampled.
    is_grey: bool = False
    is_cut_out: bool = False  # A real part of it is transparent.
    key: int | None = None  # To its content, for holding out. None: its file's bytes, or an image's pixels, give it.


class Sound(NamedTuple):
    samples: Tensor  # Of one channel, with full scale at 1.
    rate: int


@dataclass(frozen=True)
class Field:
    """A subclass names its `kind`, and overrides what differs. Its attributes are stored with the model.

    A value is "stored" as the cache holds it, and tensors have their channels first.
    """

    shape: tuple[PositiveInt, ...]  # Of one sample, as the nets see it.
    value_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # What became -1 and 1, by type.

    kind: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # Of the files that it reads.
    noun: ClassVar[str] = "image"  # What messages call one of them.

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @property
    def can_mirror(self) -> bool:
        """Along its last axis, for `data.flip`."""
        return False

    @property
    def suffix(self) -> str:
        """Of the files that it writes."""
        return self.suffixes[0]

    @property
    def applies_to(self) -> tuple[str, ...]:
        """The suffixes of the files that it has `results` for."""
        return self.suffixes

    def decode(self, content: Any) -> Frame:
        """A file's bytes, whole. It raises `UnusableFile` for a file that is to be named and skipped."""
        raise NotImplementedError

    def decode_file(self, content: Any, name: str) -> Frame:
        """For a kind with formats that only a file's name tells apart."""
        return self.decode(content)

    def crop(self, values: Any, corner: Iterable[int]) -> np.ndarray:
        """One sample of a frame's values. Partners get the same corner, each in its own units."""
        return values[tuple(slice(start, start + side) for start, side in zip(corner, self.shape[1:], strict=True))]

    def to_net(self, stored: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        return stored.to(dtype)

    def as_saved(self, outputs: Tensor) -> Tensor:
        """Scores see a net's outputs as they would see them in a file."""
        return outputs

    def pictures(self, batch: Tensor) -> Tensor | None:
        """A net's tensors as N x 1 or 3 x H x W in [-1, 1], for the grids."""
        return None

    def sound(self, sample: Tensor) -> Sound | None:
        """One of a net's tensors, if it is to be heard."""
        return None

    def write(self, sample: Tensor, file: BinaryIO) -> None:
        """One output of a net."""
        raise NotImplementedError

    def write_pieces(self, pieces: Iterable[Tensor], file: BinaryIO) -> None:
        """One output, which comes in pieces along its last axis."""
        self.write(torch.cat(list(pieces), -1), file)

    def write_all(self, samples: Iterable[tuple[str, Tensor]], count: int, open_file: Opener) -> None:
        for name, sample in samples:
            with open_file(name + self.suffix) as file:
                self.write(sample, file)

    def read(self, path: Path) -> Tensor:
        """A file, as a net takes it."""
        try:
            with memory_for(path):
                values = self._as_in_training(read_file(path.expanduser()), path.name)
        except OSError as error:
            raise UserError(f"Cannot read '{path}': {error.strerror}. Give the path of a file.") from error
        except UnusableFile as error:
            raise UserError(f"Cannot use '{path}': {error}. Give another file.") from error
        return self.to_net(torch.tensor(values).movedim(-1, 0)[None], torch.float32)[0]

    def results(self, path: Path, run: Callable[[Tensor], Tensor], reach: int) -> Iterator[Tensor]:
        """What a net makes of a file. A long one may go in pieces: the net sees `reach` along the last axis."""
        yield run(self.read(path))

    def data_keys(self) -> dict[str, Any]:
        """The keys under `data` with which other files become such samples."""
        return {}

    def in_files(self) -> "Field":
        """The field in which people keep such values."""
        return self

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @staticmethod
    def of(description: Mapping[str, Any]) -> "Field":
        """The inverse of `describe`."""
        if (kind := KINDS.get(description["kind"])) is None:
            raise UserError(
                f"This model's data is of the kind '{description['kind']}', which your own code defines. "
                "Name its task by import path, and pass --trust-code."
            )
        return TypeAdapter(kind).validate_python(description)

    # A field can prepare its own files for the store: see `store.Preparation`.
    def settled(self, examples: Iterable[Any]) -> Self:
        return self

    def identity(self) -> tuple[Any, ...]:
        return astuple(self)

    def _as_in_training(self, content: bytes, name: str) -> np.ndarray:
        return self.decode_file(content, name).values
