"""An animation that tours some seeds or projected latents, and returns to the first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from PIL import Image
from torch import Tensor

from gan_ddp import console
from gan_ddp.data.fields.image import to_picture
from gan_ddp.errors import UserError
from gan_ddp.inference.latents import LabelValue, Latent, label_of, read_latents
from gan_ddp.inference.sampling import draw, require_images, seeded
from gan_ddp.inference.styles import to_styles
from gan_ddp.inference.video import Video
from gan_ddp.storage.description import Wanted
from gan_ddp.storage.loading import Model

# Catmull-Rom: rows are the coefficients of 1, t, t^2 and t^3; columns are the four keys around a segment.
_SPLINE = [[0, 1, 0, 0], [-0.5, 0, 0.5, 0], [1, -2.5, 2, -0.5], [-0.5, 1.5, -1.5, 0.5]]


def latent_loop(keys: Tensor, frames_per_key: int, frames: Tensor | None = None, normal: bool = True) -> Tensor:
    """Points on a closed curve without corners through the keys: all K * frames_per_key, or those in `frames`.

    `normal` says that the keys were drawn from the normal distribution, and that every point should look so too.
    """
    frames = torch.arange(len(keys) * frames_per_key) if frames is None else frames
    times = (frames % frames_per_key / frames_per_key)[:, None]
    weights = times ** torch.arange(4) @ torch.tensor(_SPLINE)
    around = keys.flatten(1)[(frames[:, None] // frames_per_key + torch.arange(-1, 3)) % len(keys)]
    if normal:  # A plain blend shrinks, and looks washed out. The weights of equal keys add up before they square.
        equal = (around[:, :, None] == around[:, None]).all(dim=3).float()
        weights = weights / torch.einsum("fi,fij,fj->f", weights, equal, weights).sqrt()[:, None]
    return torch.einsum("fi,fid->fd", weights, around).unflatten(1, keys.shape[1:])


def write_animation(
    model: Model,
    seeds: list[int],
    out: Path,
    wanted: Wanted = None,
    truncation: float = 1.0,
    frames_per_seed: int = 30,
    fps: int = 25,
    latent_files: Sequence[Path] = (),
    scale: int = 1,
) -> int:
    """Returns the number of frames. The files come first. Seeds have the label wanted, or else the first stop's.

    A value such as `20..70` goes from the first stop to the last.
    """
    require_images(model, "An animation")
    for option, value in {"--frames": frames_per_seed, "--scale": scale}.items():
        if value < 1:
            raise UserError(f"{option} is {value}. Give at least 1.")
    first, last = (model.description.choose(_at_end(wanted, end)) for end in (0, -1))
    stops = read_latents(model, latent_files, first)
    if first == last and len(stops) + len(set(seeds)) < 2:
        raise UserError("An animation needs at least two different seeds or latents, such as --seeds 1,2,3.")
    label = stops[0].label if stops else label_of(model, seeds[0], first)
    height, width = (scale * side for side in model.description.item_shape[1:])
    video = Video(out, max(len(stops) + len(seeds), 2) * frames_per_seed, fps, height, width)
    stops += [replace(seeded(model, seed, first), label=label) for seed in seeds]
    if isinstance(first, dict) and isinstance(last, dict) and first != last:
        stops *= 2 if len(stops) == 1 else 1
        for at, stop in enumerate(stops):
            share, values = at / (len(stops) - 1), enumerate(cast(tuple[float, ...], stop.label))
            swept = (value + share * (last.get(place, value) - value) for place, value in values)
            stops[at] = replace(stop, label=tuple(swept))
    if any(stop.is_style for stop in stops):
        stops, truncation = [to_styles(model, stop, truncation) for stop in stops], 1.0
    elif model.description.class_names and len({stop.label for stop in stops}) > 1:
        console.warn("The latents are of several classes, so the picture jumps between them. --class keeps to one.")
    with console.progress("Drawing frames", video.frames) as task:
        video.write(_frames(model, stops, frames_per_seed, truncation, not latent_files, task))
    return video.frames


def _at_end(wanted: Wanted, end: int) -> Wanted:
    if not isinstance(wanted, Mapping):
        return wanted
    return {name: value.split("..")[end] if isinstance(value, str) else value for name, value in wanted.items()}


def _frames(
    model: Model, stops: list[Latent], frames_per_stop: int, truncation: float, normal: bool, task: console.Task
) -> Iterator[Image.Image]:
    keys = torch.cat([stop.code for stop in stops])
    for frame in range(len(stops) * frames_per_stop):
        code = latent_loop(keys, frames_per_stop, torch.tensor([frame]), normal)
        label = _label_at(stops, frame / frames_per_stop)
        # One noise for all frames, or they would flicker.
        yield to_picture(draw(model, replace(stops[0], code=code, label=label), truncation)[0])
        task.advance()


def _label_at(stops: list[Latent], place: float) -> LabelValue:
    """Vectors blend, and a class is the nearest stop's."""
    before, after = (stops[(int(place) + step) % len(stops)].label for step in (0, 1))
    if isinstance(before, tuple) and isinstance(after, tuple):
        return tuple(a + place % 1 * (b - a) for a, b in zip(before, after, strict=True))
    return stops[round(place) % len(stops)].label
