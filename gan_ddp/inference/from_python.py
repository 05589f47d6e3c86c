"""`gan_ddp.sample` and `gan_ddp.apply`: the two commands, with results that are returned and not written."""

import io
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.data.fields import Field, Image
from gan_ddp.data.images.pages import suffix_for, write_pages
from gan_ddp.data.images.samples import DeepImage
from gan_ddp.data.loading import data_config
from gan_ddp.errors import UserError
from gan_ddp.inference.applying import apply_model, fields_of
from gan_ddp.inference.results import Result, Results
from gan_ddp.inference.sampling import class_columns, draw, parse_seeds, seeded
from gan_ddp.inference.sheets import require_room
from gan_ddp.storage.loading import Model, choose_device, load_model

_MOST_SEEDS = 100_000
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def sample(
    model: str | os.PathLike[str],
    seeds: Iterable[int] | int | str = range(64),
    *,
    class_name: str | int | None = None,
    condition: Mapping[str, Any] | None = None,
    truncation: float = 1.0,
    device: str = "auto",
    trust_code: bool = False,
    generator: nn.Module | None = None,
) -> Results:
    """What `gan-ddp sample` makes of each seed, as a list that a notebook shows.

    `model` is a run folder, or anything else that `load_generator` takes. Without a class's name or index, the seeds
    take the classes in turn. A `condition` sets columns by name, in the data's units, and the others come from its
    rows. If the run trained a `generator` of your own, pass it: a copy takes the weights.
    """
    numbers = _seeds(seeds)
    if not (isinstance(truncation, Real) and math.isfinite(truncation)):
        raise UserError(f"truncation is {truncation!r}. Give a number, usually between 0.5 and 1.")
    if condition is not None and (class_name is not None or not isinstance(condition, Mapping)):
        raise UserError('Give either a class_name, or values by their columns, as in condition={"age": 30}.')
    if not (loaded := _load(model, device, trust_code, generator)).from_noise:
        raise UserError(f"{model} does not start from noise. Give it an input: gan_ddp.apply(model, image_or_path).")
    chosen = loaded.description.choose(condition if class_name is None else f"{class_name}")
    target, results = loaded.field("target"), []
    if len(target.shape) == 3:
        require_room(len(numbers), target.shape[1:], "Ask for fewer seeds at a time.")
    with console.progress("Sampling", len(numbers)) as task:
        for latent in (seeded(loaded, seed, chosen) for seed in numbers):
            target.write(draw(loaded, latent, truncation)[0], file := io.BytesIO())
            results.append(Result(latent.name + target.suffix, file.getvalue(), target))
            task.advance()
    return Results(results, class_columns(loaded, len(results), chosen))


def apply(
    model: str | os.PathLike[str],
    source: Any,
    *,
    reverse: bool = False,
    tile: int | None = None,
    full_size: bool = False,
    value_range: ValueRange | None = None,
    device: str = "auto",
    trust_code: bool = False,
    generator: nn.Module | None = None,
) -> Result | Results:
    """What `gan-ddp apply` makes of a file, a PIL image, an array or an earlier result, which a notebook shows.

    A folder, or a list of any of these, gives a list. The other arguments are the command's options, and `sample`'s.
    """
    if (loaded := _load(model, device, trust_code, generator)).from_noise:
        raise UserError(f"{model} makes images from noise, and takes none. Use gan_ddp.sample.")
    ends = data_config(value_range=value_range).value_range
    command = partial(apply_model, loaded, reverse=reverse, tile=tile, value_range=ends, full_size=full_size)
    through = partial(_through, command, *fields_of(loaded, reverse))
    if isinstance(source, list | tuple | Results):
        return Results(result for at, each in enumerate(source) for result in through(each, f"input-{at:06d}"))
    results = through(source, "input")
    return Results(results) if isinstance(source, str | os.PathLike) and _path(source).is_dir() else results[0]


def _through(command: Callable[..., object], given: Field, made: Field, source: Any, stem: str) -> list[Result]:
    """By way of files, so that there is one way through the fields."""
    with tempfile.TemporaryDirectory(prefix="gan_ddp-") as folder:
        path, out = _as_file(source, Path(folder, stem), given), Path(folder, "results")
        command(path, out, skip=path.is_dir())
        if not (files := sorted(each for each in out.rglob("*") if each.is_file())):
            raise UserError(f"No file in {path} could be used.")
        return [Result(str(file.relative_to(out)), file.read_bytes(), made) for file in files]


def _as_file(source: Any, stem: Path, given: Field) -> Path:
    if isinstance(source, str | os.PathLike):
        return _path(source)
    if isinstance(source, Result):
        return source.save(stem)
    if isinstance(source, PIL.Image.Image):
        tags = {key: source.info[key] for key in ("icc_profile", "dpi", "exif") if source.info.get(key)}
        source = source.convert("RGB") if source.mode in ("HSV", "YCbCr") else source
        source.save(path := stem.with_suffix(".png" if source.mode in _MODES_OF_PNG else ".tif"), **tags)
        return path
    if isinstance(source, Tensor):
        source = (source.float() if source.is_floating_point() and source.itemsize < 4 else source).numpy(force=True)
    if not isinstance(source, np.ndarray) or source.dtype.kind not in "buif" or not source.size:
        raise UserError(
            f"Cannot apply a model to this {type(source).__name__}. Give a path, a PIL image or an array of numbers."
        )
    if isinstance(given, Image) and not given.bands and source.ndim == 3 and source.shape[2] in (2, 4):
        page = DeepImage.of_pixels(source, {})  # In a .npy, its alpha would be one more band.
        with (path := stem.with_suffix(suffix_for(page))).open("wb") as file:
            write_pages([page], file)
        return path
    np.save(path := stem.with_suffix(".npy"), source)
    return path


def _path(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for a name such as ~draft)


def _seeds(seeds: Iterable[int] | int | str) -> list[int]:
    asked = islice(seeds, _MOST_SEEDS + 1) if isinstance(seeds, Iterable) and not isinstance(seeds, str) else [seeds]
    numbers = [seed for each in asked for seed in parse_seeds(f"{each}", _MOST_SEEDS)]
    if not 0 < len(numbers) <= _MOST_SEEDS:
        raise UserError(f"Give from 1 to {_MOST_SEEDS:,} seeds, as in seeds=range(16). `gan-ddp sample` takes more.")
    return numbers


def _load(model: str | os.PathLike[str], device: str, trust_code: bool, generator: nn.Module | None) -> Model:
    if not isinstance(model, str | os.PathLike):
        raise UserError(
            f"The model is a {type(model).__name__}. Give the run's folder, which gan_ddp.train returns, and a net of "
            "your own as generator=G."
        )
    if (device := str(device)) not in ("auto", "cpu", "cuda"):
        raise UserError(f"device is '{device}'. Give auto, cpu or cuda.")
    return load_model(model, trust_code, choose_device(device), generator)
