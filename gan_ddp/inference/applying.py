"""Passing files through a model that takes them."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from PIL import Image
from torch import Tensor

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.data import fields
from gan_ddp.data.images.originals import Originals
from gan_ddp.data.limits import MAX_PIXELS, UnusableFile
from gan_ddp.data.sources.containers import Folder
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError, printable
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.tiling import TiledNet
from gan_ddp.storage.loading import Model
from gan_ddp.tasks.task import Task

Writer = Callable[[BinaryIO], object]  # Computes a result, and writes it.
_TRIAL_SIDES = {1: 65, 2: 66, 4: 68, 8: 72, 16: 80, 32: 96, 64: 64, 128: 128, 256: 256}  # Odd multiples of strides.


def apply_model(
    model: Model,
    source: Path,
    out: Path,
    reverse: bool = False,
    tile: int | None = None,
    value_range: ValueRange | None = None,
) -> tuple[int, list[str]]:
    """Write a result to `out` for a file, or for each in a folder and its subfolders.

    Returns how many were written, and a line for each file that was skipped, which has been shown as a warning.
    `tile` is in the input's pixels. Inputs of a type that has no `value_range` get one scale, as a data set would.
    """
    if tile is not None and tile < 16:
        raise UserError(f"--tile is {tile}. Give at least 16.")
    if reverse and "reverse" not in inspect.signature(model.generator.forward).parameters:
        raise UserError("This model has one direction only. Leave out --reverse, which is for the task 'cycle'.")
    given, made = [model.field(name).in_files() for name in ("input", "target")][:: -1 if reverse else 1]
    destinations = _destinations(source, out, given, made.suffixes[0])
    run = partial(model.infer, reverse=True) if reverse else model.infer
    if isinstance(given, fields.Image) and isinstance(made, fields.Image):
        if not {given.shape[0], made.shape[0]} <= {1, 3}:
            raise UserError("This model's images are neither grey nor RGB. Call it through gan_ddp.load_generator.")
        if model.own_task is not None and type(model.own_task).prepare is not Task.prepare:
            tile = tile or MAX_PIXELS  # It may choose something for the whole image, such as a hole.
        originals = Originals(list(destinations), value_range or given.value_ranges)
        read = partial(_in_tiles, _tiled(model, run, given.shape[0], tile), originals, given.shape[0])
    else:
        read = partial(_at_once, model, given, made)
    skipped = []
    with output_folder(out) as folder, console.progress("Images", len(destinations)) as task:
        for path, destination in destinations.items():
            try:
                write = read(path)
            except (UnusableFile, OSError, UserError) as error:  # The last: it needs an extra, or more memory.
                skipped.append(printable(f"{path}: {getattr(error, 'strerror', error)}", one_line=True))
                console.warn(f"Skipped {skipped[-1]}.")
            else:
                with folder.file(destination.relative_to(out)) as file, private_randomness(0, model.device):
                    write(file)
            task.advance()
    return len(destinations) - len(skipped), skipped


def _at_once(model: Model, given: fields.Field, made: fields.Field, path: Path) -> Writer:
    inputs = given.read(path)[None].to(model.device)
    return torch.no_grad()(lambda file: made.write(model.infer(inputs)[0], file))


def _in_tiles(net: TiledNet, originals: Originals, channels: int, path: Path) -> Writer:
    image, alpha = originals.read(path, channels)
    return lambda file: _result(net, image, alpha, path.name).save(file, format="PNG")


def _destinations(source: Path, out: Path, given: fields.Field, suffix: str) -> dict[Path, Path]:
    """Where each input's result goes. Inputs that share a stem keep their suffixes: a.jpg.png and a.tif.png."""
    if not source.exists():
        raise UserError(f"There is nothing at '{source}'. Give a file or a folder.")
    root, inputs = (source, _files_in(source, out, given)) if source.is_dir() else (source.parent, [source])
    if not inputs:
        raise UserError(f"Found no {given.kind}s in '{source}'. Give a file, or a folder that holds some.")
    stems = Counter(str(path.with_suffix("")).casefold() for path in inputs)  # Some file systems ignore case.
    originals, taken, destinations = {path.resolve() for path in inputs}, set(), {}
    for path in inputs:
        is_shared = stems[str(path.with_suffix("")).casefold()] > 1
        folder, name = out / path.parent.relative_to(root), path.name if is_shared else path.stem
        while str(destination := folder / f"{name}{suffix}").casefold() in taken:
            name += "_"
        if destination.resolve() in originals:
            raise UserError(f"The results would overwrite {destination}, which is an input. Choose another --out.")
        if name != path.stem:
            console.warn(f"Another input has the stem of {path}, so its result is {destination}.")
        taken.add(str(destination).casefold())
        destinations[path] = destination
    return destinations


def _files_in(source: Path, out: Path, given: fields.Field) -> list[Path]:
    """An `out` inside the folder holds earlier results, which are not inputs."""
    folder, results = Folder(source), out.resolve()
    paths = [folder.locate(name) for name in folder.names if name.lower().endswith(given.suffixes)]
    holds_source = source.resolve().is_relative_to(results)
    return sorted(path for path in paths if holds_source or not path.parent.resolve().is_relative_to(results))


def _tiled(model: Model, run: Callable[[Tensor], Tensor], channels: int, tile: int | None) -> TiledNet:
    generator, device = model.generator, model.device
    dtype = next((weight.dtype for weight in generator.parameters()), torch.float32)
    scale, stride = getattr(generator, "scale", None), getattr(generator, "stride", None)
    if not (isinstance(scale, int) and isinstance(stride, int)):
        scale, found_stride = _find_by_trial(run, torch.zeros(1, channels, 1, 1, device=device, dtype=dtype))
        stride = stride if isinstance(stride, int) else found_stride
    return TiledNet(generator, run, scale, stride, device, dtype, tile)


@torch.no_grad()
def _find_by_trial(run: Callable[[Tensor], Tensor], pixel: Tensor) -> tuple[int, int]:
    """The scale, and the smallest stride whose multiples come out at a whole multiple of their size."""
    for stride, side in _TRIAL_SIDES.items():
        try:
            outputs = run(pixel.repeat(1, 1, side, side))
        except (RuntimeError, ValueError, AssertionError) as error:
            reason = str(error).partition("\n")[0][:200]
            continue
        if outputs.ndim == 4 and outputs.shape[2] == outputs.shape[3] and outputs.shape[2] % side == 0:
            return outputs.shape[2] // side, stride
        reason = f"{side}x{side} pixels gave the shape {tuple(outputs.shape)}"
    raise UserError(
        f"This model does not map images of {pixel.shape[1]} channels to images a whole number of times as large "
        f"({reason}). Give it the integer attributes scale and stride."
    )


def _result(net: TiledNet, image: Image.Image, alpha: Image.Image | None, name: str) -> Image.Image:
    tiles = sum(map(len, net.boxes(image)))
    with console.progress(f"Tiles of {name}", tiles) if tiles > 1 else nullcontext() as task:
        result = net(image) if task is None else net(image, task.advance)
    if alpha is not None:
        result.putalpha(alpha.resize(result.size, Image.Resampling.BICUBIC))
    return result
