"""Passing files through a model that takes them."""

import inspect
import os
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import torch

from gan_ddp import console
from gan_ddp.config.schema import ValueRange, spelled
from gan_ddp.data.fields import Field, Image
from gan_ddp.data.images.pages import read_pages, suffix_for, write_pages
from gan_ddp.data.limits import MAX_PIXELS, UnusableFile, memory_for, read_file
from gan_ddp.data.sources.containers import Folder
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError, printable
from gan_ddp.inference.footage import VIDEO_SUFFIXES, Footage
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.retouching import Retoucher
from gan_ddp.models.tiling import TiledNet
from gan_ddp.storage.loading import Model
from gan_ddp.tasks.task import Task

Result = tuple[str, Callable[[BinaryIO], object]]  # A suffix, and what writes the file.
_USUAL_REACH = 128  # How far a net is taken to see along a signal, unless it says.
_LONGEST_STEM = 251  # Bytes, which leaves room for a suffix.


def apply_model(
    model: Model,
    source: Path,
    out: Path,
    reverse: bool = False,
    tile: int | None = None,
    value_range: ValueRange | None = None,
    full_size: bool = False,
    skip: bool = True,
) -> tuple[int, list[str]]:
    """Write a result to `out` for a file, or for each in a folder and its subfolders.

    Returns how many were written, and a line for each file that was skipped, which has been shown as a warning.
    Without `skip`, such a file is an error.
    """
    given, made = fields_of(model, reverse)
    in_tiles = all(isinstance(each, Image) and len(each.shape) == 3 for each in (given, made))
    stems = _stems(source, out, given, VIDEO_SUFFIXES * in_tiles)
    if in_tiles:
        convert = partial(
            _retouched, replace(retoucher_for(model, reverse, tile, value_range, full_size), paths=[*stems])
        )
    else:
        convert = partial(_through_fields, model, given, made)
    originals, skipped = {path.resolve() for path in stems}, []
    with output_folder(out) as folder, console.progress("Files", len(stems)) as task:
        for path, stem in stems.items():
            try:
                with private_randomness(0, model.device):
                    suffix, write = _tried(convert, path)
                    if (destination := out / f"{stem}{suffix}").resolve() in originals:
                        raise UserError(f"The results would overwrite {destination}, an input. Choose another --out.")
                    with folder.file(f"{stem}{suffix}") as file:
                        write(file)
            except UnusableFile as error:
                if not skip:
                    raise UserError(f"Cannot use {path.name}: {error}.") from error
                skipped.append(printable(f"{path}: {error}", one_line=True))
                console.warn(f"Skipped {skipped[-1]}.")
            task.advance()
    return len(stems) - len(skipped), skipped


def retoucher_for(
    model: Model,
    reverse: bool = False,
    tile: int | None = None,
    value_range: ValueRange | None = None,
    full_size: bool = False,
) -> Retoucher:
    """`tile` is in the input's pixels."""
    given, made = fields_of(model, reverse)
    assert isinstance(given, Image) and isinstance(made, Image)
    if tile is not None and tile < 16:
        raise UserError(f"--tile is {tile}. Give at least 16.")
    if model.own_task is not None and type(model.own_task).prepare is not Task.prepare:
        tile = tile or MAX_PIXELS  # It may choose something for the whole image, such as a hole.
    if full_size or given is made:  # A task such as inpainting changes a part, and resizing would blur the rest.
        given, made = (each := replace(given, resized_to=None)), each if made is given else made
    elif given.resized_to:
        console.say(
            f"The model learnt on images that were resized to {spelled(given.resized_to)} pixels, so it works at that "
            "size, and its results are resized back. --full-size runs it on the files' own pixels."
        )
    run = partial(model.infer, reverse=True) if reverse else model.infer
    net = TiledNet.of(model.generator, run, given.shape[0], model.device, tile)
    restores = model.description.restores and given.shape[0] == made.shape[0]
    return Retoucher(net, given, made, restores, value_range=value_range)


def fields_of(model: Model, reverse: bool) -> tuple[Field, Field]:
    """What G is given and what it makes. They are one object if the task makes its inputs from the targets."""
    if reverse and "reverse" not in inspect.signature(model.generator.forward).parameters:
        raise UserError("This model has one direction only. Leave out --reverse, which is for the task 'cycle'.")
    made = model.field("target").in_files()
    given = model.field("input").in_files() if model.description.input_shape else made
    return (made, given) if reverse else (given, made)


def _tried(convert: Callable[[Path], Result], path: Path) -> Result:
    try:
        with memory_for(path):
            return convert(path)
    except (OSError, UserError) as error:  # The last: it needs an extra, or more memory.
        raise UnusableFile(getattr(error, "strerror", None) or str(error).rstrip(".")) from error


def _through_fields(model: Model, given: Field, made: Field, path: Path) -> Result:
    @torch.no_grad()
    def run(inputs: torch.Tensor) -> torch.Tensor:
        return model.infer(inputs[None].to(model.device))[0]

    pieces = given.results(path, run, getattr(model.generator, "reach", _USUAL_REACH))
    return made.suffix, partial(made.write_pieces, chain([next(pieces)], pieces))


def _retouched(retoucher: Retoucher, path: Path) -> Result:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return (footage := Footage(path, retoucher)).suffix, footage.write
    pages = (retoucher(page, path.name) for page in read_pages(read_file(path), getattr(retoucher.given, "axes", None)))
    return suffix_for(first := next(pages)), partial(write_pages, chain([first], pages))


def _stems(source: Path, out: Path, given: Field, further: tuple[str, ...]) -> dict[Path, str]:
    """Each input's result, from `out` and without its suffix. Inputs that share a stem keep theirs: a.jpg.png."""
    if not source.exists():
        raise UserError(f"There is nothing at '{source}'. Give a file or a folder.")
    root, suffixes = source if source.is_dir() else source.parent, given.applies_to + further
    if not (inputs := _files_in(source, out, suffixes) if source.is_dir() else [source]):
        what = "images" if isinstance(given, Image) else f"{given.kind} files"
        raise UserError(f"Found no {what} in '{source}'. Give a file, or a folder that holds some.")
    counts = Counter(str(path.with_suffix("")).casefold() for path in inputs)  # Some file systems ignore case.
    taken, stems = set(), {}
    for path in inputs:
        folder = path.parent.relative_to(root)
        name = path.name if counts[str(path.with_suffix("")).casefold()] > 1 else path.stem
        while str(stem := folder / _shortened(name)).casefold() in taken:
            name += "_"
        if stem.name != path.stem:
            cause = "Another input has the stem" if stem.name == name else "No suffix fits after the name"
            console.warn(f"{cause} of {path}, so its result has the stem '{stem.name}'.")
        taken.add(str(stem).casefold())
        stems[path] = str(stem)
    return stems


def _shortened(name: str) -> str:
    if len(encoded := os.fsencode(name)) <= _LONGEST_STEM:
        return name
    return f"{encoded[: _LONGEST_STEM - 9].decode(errors='ignore')}~{zlib.crc32(encoded):08x}"


def _files_in(source: Path, out: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """An `out` inside the folder holds earlier results, which are not inputs."""
    folder, results = Folder(source), out.resolve()
    paths = [folder.locate(name) for name in folder.names if name.lower().endswith(suffixes)]
    holds_source = source.resolve().is_relative_to(results)
    return sorted(path for path in paths if holds_source or not path.parent.resolve().is_relative_to(results))
