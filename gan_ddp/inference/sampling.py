"""Samples by seed."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.contracts import Truncatable, call
from gan_ddp.data import to_uint8
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError
from gan_ddp.inference.output import output_folder
from gan_ddp.runs.pictures import make_grid, save_png
from gan_ddp.stored.loading import Model

_LARGEST_SEED = 2**32 - 1  # PyTorch's CPU generator ignores the higher bits.
_MOST_SEEDS, _MOST_IN_GRID = 10_000_000, 4096


def parse_seeds(text: str) -> list[int]:
    """`0-3,7` is 0, 1, 2, 3 and 7."""
    seeds: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,20})(?:-(\d{1,20}))?", part.strip())):
            raise UserError(
                f"Cannot read the seeds '{text}'. Write whole numbers and ranges, such as 0-63 or 1,5,10-12."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UserError(f"The seed range {part} runs backwards. Write {last}-{first}.")
        if last > _LARGEST_SEED:
            raise UserError(f"The seed {last} is too large. Use seeds up to {_LARGEST_SEED}.")
        if len(seeds) + last - first >= _MOST_SEEDS:
            raise UserError(f"'{text}' is more than {_MOST_SEEDS:,} seeds. Ask for fewer at a time.")
        seeds += range(first, last + 1)
    return seeds


def latent_of(model: Model, seed: int) -> Tensor:
    if model.description.numpy_seeds:
        return torch.from_numpy(np.random.RandomState(seed).randn(1, model.latent_dim)).float()
    return torch.randn(1, model.latent_dim, generator=torch.Generator().manual_seed(seed))


def label_of(model: Model, seed: int, chosen: int | None) -> int | None:
    """Unless a class is chosen, seeds take the classes in turn."""
    classes = len(model.description.class_names)
    return seed % classes if chosen is None and classes else chosen


@torch.no_grad()
def generate(model: Model, z: Tensor, label: int | None, truncation: float = 1.0, noise_seed: int = 0) -> Tensor:
    """Run the generator on latents of one class. `noise_seed` fixes whatever it draws by itself."""
    if not math.isfinite(truncation):
        raise UserError(f"--truncation is {truncation}. Give a number, usually between 0.5 and 1.")
    generator, z = model.generator, z.to(model.device)
    labels = None if label is None else torch.full((len(z),), label, device=model.device)
    with private_randomness(noise_seed, model.device):
        if truncation != 1 and isinstance(generator, Truncatable) and callable(generator.truncated):
            return generator.truncated(z, labels, truncation).cpu()
        return call(generator, z * truncation, labels).cpu()


def write_samples(
    model: Model,
    seeds: list[int],
    out: Path,
    class_name: str | None = None,
    truncation: float = 1.0,
    grid: bool = False,
) -> None:
    """Write `seed-000000.png` and so on, or `samples.npy` for data that is not images."""
    chosen, is_images = model.description.find_class(class_name), model.description.is_images
    if grid:
        require_images(model, "--grid")
        if len(seeds) > _MOST_IN_GRID:
            raise UserError(f"A grid holds up to {_MOST_IN_GRID} images, not {len(seeds)}. Leave out --grid or seeds.")
    kept = []
    with output_folder(out), console.progress("Sampling", len(seeds)) as task:
        for seed in seeds:
            # One at a time: kernels round differently at other batch sizes, and a seed must give one image.
            sample = generate(model, latent_of(model, seed), label_of(model, seed, chosen), truncation, seed)
            if is_images:
                save_png(to_uint8(sample[0]), out / f"seed-{seed:06d}.png")
            if grid or not is_images:
                kept.append(sample)
            task.advance()
        if grid:
            save_png(make_grid(torch.cat(kept), _columns(model, len(seeds), chosen)), out / "grid.png")
        if not is_images:
            np.save(out / "samples.npy", torch.cat(kept).numpy())


def _columns(model: Model, count: int, chosen: int | None) -> int | None:
    """A column for each class, where that gives a grid of reasonable shape."""
    classes = len(model.description.class_names)
    return classes if chosen is None and classes <= count <= 2 * classes**2 and count % classes == 0 else None


def require_images(model: Model, purpose: str) -> None:
    if not model.description.is_images:
        raise UserError(
            f"{purpose} is for images, and this model makes other data. `gan-ddp sample` saves that as .npy."
        )
