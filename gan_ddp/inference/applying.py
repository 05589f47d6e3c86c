"""Passing image files through a generator from images to images."""

import inspect
import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from gan_ddp import console
from gan_ddp.config.schema import ValueRange
from gan_ddp.contracts import samples_of
from gan_ddp.data import colour
from gan_ddp.data.decoding import UnusableImage, as_image
from gan_ddp.data.depth.scale import Scale, stated
from gan_ddp.data.formats.containers import is_litter, read_file
from gan_ddp.data.formats.image_files import is_image
from gan_ddp.data.limits import memory_for
from gan_ddp.errors import UserError, printable
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.tiling import TiledNet

_TRIAL_SIDES = {1: 65, 2: 66, 4: 68, 8: 72, 16: 80, 32: 96, 64: 64, 128: 128, 256: 256}  # Odd multiples of strides.


def apply_model(
    generator: nn.Module,
    source: Path,
    out: Path,
    device: torch.device,
    reverse: bool = False,
    tile: int | None = None,
    input_channels: int | None = None,
    value_range: ValueRange | None = None,
) -> tuple[int, list[str]]:
    """Write `out/<stem>.png` for a file, or for each image in a folder and its subfolders.

    Returns how many were written, and a line for each file that was skipped, which has been shown as a warning.
    `tile` is in the input's pixels. `input_channels` is for a generator without that attribute; the default is 3.
    Inputs of a type that `value_range` does not cover get one scale, as a data set would.
    """
    if tile is not None and tile < 16:
        raise UserError(f"--tile is {tile}. Give at least 16.")
    if reverse and "reverse" not in inspect.signature(generator.forward).parameters:
        raise UserError("This model has one direction only. Leave out --reverse, which is for the task 'cycle'.")
    attribute = "output_channels" if reverse else "input_channels"
    channels = getattr(generator, attribute, None) or input_channels or 3
    if channels not in (1, 3):
        raise UserError(f"This model takes {channels} channels, and image files give 1 or 3. Call it from Python.")
    destinations = _destinations(source, out)
    net = _tiled(generator.to(device).eval(), torch.device(device), reverse, channels, tile)
    skipped, scale = [], _InputScale(list(destinations), value_range)
    with output_folder(out) as folder, console.progress("Images", len(destinations)) as task:
        for path, destination in destinations.items():
            try:
                image, alpha = _read(path, channels, scale)
            except UnusableImage as error:
                skipped.append(printable(f"{path}: {error}", one_line=True))
                console.warn(f"Skipped {skipped[-1]}.")
            else:
                folder.save_png(_result(net, image, alpha, destination.name), destination.relative_to(out))
            task.advance()
    return len(destinations) - len(skipped), skipped


def _destinations(source: Path, out: Path) -> dict[Path, Path]:
    """Where each input's result goes. Inputs that share a stem keep their suffixes: a.jpg.png and a.tif.png."""
    if not source.exists():
        raise UserError(f"There is nothing at '{source}'. Give an image file or a folder.")
    root, inputs = (source, _images_in(source, out)) if source.is_dir() else (source.parent, [source])
    if not inputs:
        raise UserError(f"Found no images in '{source}'. Give an image file, or a folder that holds some.")
    stems = Counter(str(path.with_suffix("")).casefold() for path in inputs)  # Some file systems ignore case.
    originals, taken, destinations = {path.resolve() for path in inputs}, set(), {}
    for path in inputs:
        is_shared = stems[str(path.with_suffix("")).casefold()] > 1
        folder, name = out / path.parent.relative_to(root), path.name if is_shared else path.stem
        while str(destination := folder / f"{name}.png").casefold() in taken:
            name += "_"
        if destination.resolve() in originals:
            raise UserError(f"The results would overwrite {destination}, which is an input. Choose another --out.")
        if name != path.stem:
            console.warn(f"Another input has the stem of {path}, so its result is {destination}.")
        taken.add(str(destination).casefold())
        destinations[path] = destination
    return destinations


def _images_in(folder: Path, out: Path) -> list[Path]:
    """An `out` inside the folder holds earlier results, which are not inputs."""
    found, results = [], out.resolve()
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not is_litter(name) and Path(parent, name).resolve() != results]
        found += [Path(parent, name) for name in names if is_image(name) and not is_litter(name)]
    return sorted(found)


def _tiled(generator: nn.Module, device: torch.device, reverse: bool, channels: int, tile: int | None) -> TiledNet:
    run = partial(samples_of, generator, reverse=True) if reverse else partial(samples_of, generator)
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
        f"({reason}). Give it the integer attributes input_channels, scale and stride."
    )


class _InputScale:
    """All inputs are looked at only if one needs a scale that was not given."""

    def __init__(self, paths: list[Path], given: ValueRange | None) -> None:
        self._paths, self._given, self._scale, self._is_settled = paths, given, Scale(given), False

    def read(self, path: Path) -> Image.Image:
        content = read_file(path)
        if not self._is_settled:
            if (image := self._scale.measure(content, str(path))) is not None:
                return as_image(image)
            self._settle()
        return as_image(self._scale(content))

    def _settle(self) -> None:
        self._scale, self._is_settled = Scale(self._given), True
        for path in self._paths:
            with suppress(OSError, UnusableImage, UserError):  # It is named in its turn.
                self._scale.measure(read_file(path), str(path))
        for note in self._scale.settle():
            console.warn(note.replace("data.value_range=[BLACK,WHITE]", "--value-range BLACK WHITE"))
        if self._scale.ranges:
            console.say(f"{stated(self._scale.ranges, '--value-range')}.")


def _read(path: Path, channels: int, scale: _InputScale) -> tuple[Image.Image, Image.Image | None]:
    """The upright colours at full size, and the alpha if there is any."""
    try:
        with memory_for(path):
            image = scale.read(path)
    except OSError as error:
        raise UnusableImage(error.strerror) from error
    except UserError as error:  # A format that needs an extra, or more memory.
        raise UnusableImage(str(error)) from error
    profile, alpha = image.info.get("icc_profile"), None
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image, alpha = Image.merge("RGB", image.split()[:3]), image.getchannel("A")
    return colour.to_srgb(colour.flatten(image), profile).convert("L" if channels == 1 else "RGB"), alpha


def _result(net: TiledNet, image: Image.Image, alpha: Image.Image | None, name: str) -> Image.Image:
    tiles = sum(map(len, net.boxes(image)))
    with console.progress(f"Tiles of {name}", tiles) if tiles > 1 else nullcontext() as task:
        result = net(image) if task is None else net(image, task.advance)
    if alpha is not None:
        result.putalpha(alpha.resize(result.size, Image.Resampling.BICUBIC))
    return result
