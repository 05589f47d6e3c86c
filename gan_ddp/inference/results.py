"""What `sample` and `apply` return in Python: the files that the commands would write, held in memory."""

import base64
import html
import io
import math
import mimetypes
import os
import wave
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
import PIL.Image
import torch

from gan_ddp import notebook
from gan_ddp.data.fields import Audio, Field, Image
from gan_ddp.data.fields.image import to_picture
from gan_ddp.data.images.axes import read_array
from gan_ddp.data.images.colour import flatten
from gan_ddp.data.images.pages import joined, read_pages
from gan_ddp.data.images.scale import Scale
from gan_ddp.data.pixels import as_pictures, to_float
from gan_ddp.errors import UserError, first_line, printable
from gan_ddp.inference.footage import VIDEO_SUFFIXES
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.sheets import Sheet

_MOST_SHOWN, _MOST_BYTES_PLAYED = 256, 32_000_000


@dataclass(frozen=True, repr=False)
class Result:
    """One file. A notebook shows or plays it, and `numpy.asarray` gives its values, in the data's type and units."""

    name: str
    content: bytes
    _field: Field

    @property
    def image(self) -> PIL.Image.Image:
        """As a PIL image of 8 bits, which for deeper data is only a view."""
        if (picture := self._picture()) is None:
            raise UserError(f"{self.name} is no picture. Save it, or take its values with numpy.asarray.")
        return picture

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it to a file, or into a folder. Another suffix than its own converts its `image`."""
        path, content = Path(os.path.expanduser(path)), self.content  # noqa: PTH111 (Path's raises for ~draft)
        path = path / self.name if path.is_dir() or not path.suffix else path
        if path.suffix.lower().replace(".tiff", ".tif") != self._suffix:
            try:
                self.image.save(file := io.BytesIO(), PIL.Image.registered_extensions()[path.suffix.lower()])
            except (KeyError, OSError, ValueError) as error:
                cause = "" if isinstance(error, KeyError | UserError) else f" ({first_line(error)})"
                raise UserError(f"Cannot save {self.name} as {path.suffix}{cause}. Use {self._suffix}.") from None
            content = file.getvalue()
        with output_folder(path.parent) as folder, folder.file(path.name) as out:
            out.write(content)
        return path

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values(), dtype)

    def __repr__(self) -> str:
        return f"<Result {self.name!r}>"

    def _repr_png_(self) -> bytes | None:
        return None if (picture := self._picture()) is None else notebook.to_png(picture)

    def _repr_html_(self) -> str | None:
        return _players([self])

    @property
    def _suffix(self) -> str:
        return Path(self.name).suffix

    @property
    def _player(self) -> str | None:
        return "audio" if self._suffix == ".wav" else "video" if self._suffix in VIDEO_SUFFIXES else None

    def _values(self) -> np.ndarray:
        if self._suffix == ".npy":
            return read_array(self.content)
        if isinstance(self._field, Audio):
            with wave.open(io.BytesIO(self.content)) as sound:
                return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(2**15)
        if self._player == "video":
            raise UserError(f"{self.name} is a video, which is not read into an array. Save it.")
        if not isinstance(self._field, Image):
            return self._field.decode_file(self.content, self.name).values
        pages = np.stack([joined(page) for page in read_pages(self.content)])
        return pages.squeeze(tuple(axis for axis in (0, -1) if pages.shape[axis] == 1))

    def _picture(self) -> PIL.Image.Image | None:
        """Of the first page, on the training data's scale."""
        field = self._field
        if self._player:
            return None
        if not isinstance(field, Image):
            stored = torch.tensor(field.decode_file(self.content, self.name).values).movedim(-1, 0)[None]
            pictures = field.pictures(field.to_net(stored, torch.float32))
            return None if pictures is None else to_picture(pictures[0])
        page = next(read_pages(self.content, getattr(field, "axes", None)))
        levels = torch.tensor(page.in_levels(Scale(field.value_ranges).of(page))).movedim(-1, 0)
        picture = to_picture(as_pictures(to_float(levels[None, : page.channels]))[0])
        if page.alpha is not None and page.channels in (1, 3):
            picture.putalpha(to_picture(to_float(levels[-1:])))
        return picture


class Results(Sequence[Result]):
    """A list of them, which a notebook shows as one grid, or as players."""

    def __init__(self, results: Iterable[Result], columns: int | None = None) -> None:
        self._results, self._columns = list(results), columns

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: int | slice) -> "Result | Results":
        return Results(self._results[index]) if isinstance(index, slice) else self._results[index]

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write each under its name."""
        path = Path(os.path.expanduser(folder))  # noqa: PTH111
        if path.suffix.lower() in Image.suffixes and not path.is_dir():
            raise UserError(f"These are {len(self)} files, so give a folder. For one picture: .grid.save('{path}').")
        with output_folder(path) as out:
            for result in self:
                with out.file(result.name) as file:
                    file.write(result.content)
        return path

    @property
    def grid(self) -> PIL.Image.Image:
        """The first 256 in one PIL image. Those that are too large for that are shrunk."""
        if (grid := self._grid(8 * notebook.WIDEST)) is None:
            raise UserError("These are no pictures. Save them, or take their values with numpy.asarray.")
        return grid

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array([np.asarray(result) for result in self], dtype)

    def __repr__(self) -> str:
        return f"<{len(self):,} results: {', '.join(repr(each.name) for each in self[:3])}{', ...' * (len(self) > 3)}>"

    def _repr_png_(self) -> bytes | None:
        return None if (grid := self._grid(notebook.WIDEST)) is None else notebook.to_png(grid)

    def _repr_html_(self) -> str | None:
        return _players(self[:_MOST_SHOWN])

    def _grid(self, widest: int) -> PIL.Image.Image | None:
        shown = self[:_MOST_SHOWN]
        columns, pictures = self._columns or math.ceil(math.sqrt(len(shown))), []
        for picture in filter(None, map(Result._picture, shown)):
            picture.thumbnail((widest // columns, widest // columns))
            pictures.append(flatten(picture))
        if not pictures:
            return None
        size = max(each.height for each in pictures), max(each.width for each in pictures)
        sheet = Sheet(math.ceil(len(pictures) / columns), columns, size, max(len(each.mode) for each in pictures))
        for place, picture in enumerate(pictures):
            sheet.paste(picture, *divmod(place, columns))
        return sheet.picture


def _players(results: Sequence[Result]) -> str | None:
    """Only if all are sounds or videos, as a notebook would show this in place of the pictures."""
    if not (results and all(result._player for result in results)):
        return None
    rows, room = [], _MOST_BYTES_PLAYED
    for result in results:
        player = "(too large for a notebook: save it)"
        if len(result.content) <= room:
            room -= len(result.content)
            kind = "audio/wav" if result._player == "audio" else mimetypes.guess_type(f"a{result._suffix}")[0]
            source = f"data:{kind};base64,{base64.b64encode(result.content).decode()}"
            player = f'<{result._player} controls src="{source}"></{result._player}>'
        rows.append(f"<div><pre>{html.escape(printable(result.name))}</pre>{player}</div>")
    return "".join(rows)
