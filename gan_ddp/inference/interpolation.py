"""An animation that tours some seeds and returns to the first."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gan_ddp import console
from gan_ddp.data import to_uint8
from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_file
from gan_ddp.inference.sampling import generate, label_of, latent_of, require_images
from gan_ddp.stored.loading import Model

_FORMATS = {".gif": "GIF", ".webp": "WEBP"}
_MOST_FPS = 50  # Browsers slow down GIFs that are any faster.
# Catmull-Rom: rows are the coefficients of 1, t, t^2 and t^3; columns are the four keys around a segment.
_SPLINE = [[0, 1, 0, 0], [-0.5, 0, 0.5, 0], [1, -2.5, 2, -0.5], [-0.5, 1.5, -1.5, 0.5]]


def latent_loop(keys: Tensor, frames_per_key: int) -> Tensor:
    """A closed curve without corners through K x D normal latents: (K * frames_per_key) x D."""
    times = torch.arange(frames_per_key) / frames_per_key
    spline = times[:, None] ** torch.arange(4) @ torch.tensor(_SPLINE)
    distinct, places = keys.unique(dim=0, return_inverse=True)
    segments = []
    for key in range(len(keys)):
        around = places[torch.arange(key - 1, key + 3) % len(keys)]
        weights = torch.zeros(frames_per_key, len(distinct)).index_add_(1, around, spline)
        # Weights of unit length keep every frame normally distributed; a plain blend shrinks, and looks washed out.
        segments.append(F.normalize(weights, dim=1) @ distinct)
    return torch.cat(segments)


def write_animation(
    model: Model,
    seeds: list[int],
    out: Path,
    class_name: str | None = None,
    truncation: float = 1.0,
    frames_per_seed: int = 30,
    fps: int = 25,
) -> int:
    """Returns the number of frames. All are of one class: the one named, or the first seed's."""
    require_images(model, "An animation")
    if len(set(seeds)) < 2:
        raise UserError("An animation needs at least two different seeds, such as --seeds 1,2,3.")
    if frames_per_seed < 1:
        raise UserError(f"--frames is {frames_per_seed}. Give at least 1.")
    if not 1 <= fps <= _MOST_FPS:
        raise UserError(f"--fps is {fps}. Give 1 to {_MOST_FPS}.")
    label = label_of(model, seeds[0], model.description.find_class(class_name))
    latents = latent_loop(torch.cat([latent_of(model, seed) for seed in seeds]), frames_per_seed)
    frames = []
    with output_file(out, _FORMATS) as file, console.progress("Drawing frames", len(latents)) as task:
        for z in latents.split(1):
            picture = to_uint8(generate(model, z, label, truncation, noise_seed=seeds[0])[0])
            frames.append(Image.fromarray(picture.permute(1, 2, 0).squeeze(2).numpy()))
            task.advance()
        timing = {"duration": round(1000 / fps), "loop": 0}
        frames[0].save(file, _FORMATS[out.suffix], save_all=True, append_images=frames[1:], lossless=True, **timing)
    return len(frames)
