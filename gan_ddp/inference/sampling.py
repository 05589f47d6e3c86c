"""Samples by seed, or from stored latents."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.contracts import Truncatable, samples_of
from gan_ddp.data.fields.image import to_picture
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError
from gan_ddp.inference.latents import LabelValue, Latent, label_of, labels_for, read_latents
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.sheets import Sheet, require_room
from gan_ddp.inference.styles import synthesize, to_styles
from gan_ddp.storage.description import Choice, Wanted
from gan_ddp.storage.loading import Model

_LARGEST_SEED = 2**32 - 1  # PyTorch's CPU generator ignores the higher bits.
MOST_SEEDS, MOST_IN_GRID = 10_000_000, 4096


def parse_seeds(text: str, most: int = MOST_SEEDS, noun: str = "seed") -> list[int]:
    """`0-3,7` is 0, 1, 2, 3 and 7."""
    ranges = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,20})(?:-(\d{1,20}))?", part.strip())):
            raise UserError(
                f"Cannot read the {noun}s '{text}'. Write whole numbers and ranges, such as 0-63 or 1,5,10-12."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UserError(f"The {noun} range {part} runs backwards. Write {last}-{first}.")
        if last > _LARGEST_SEED:
            raise UserError(f"The {noun} {last} is too large. Use {noun}s up to {_LARGEST_SEED}.")
        ranges.append(range(first, last + 1))
    if (count := sum(map(len, ranges))) > most:
        raise UserError(f"That is {count:,} {noun}s, and the limit here is {most:,}. Ask for fewer at a time.")
    return list(chain(*ranges))


def latent_of(model: Model, seed: int) -> Tensor:
    if model.description.numpy_seeds:
        return torch.from_numpy(np.random.RandomState(seed).randn(1, model.latent_dim)).float()
    return torch.randn(1, model.latent_dim, generator=torch.Generator().manual_seed(seed))


def seeded(model: Model, seed: int, chosen: Choice) -> Latent:
    return Latent(f"seed-{seed:06d}", latent_of(model, seed), label_of(model, seed, chosen), noise_seed=seed)


@torch.no_grad()
def generate(model: Model, z: Tensor, label: LabelValue, truncation: float = 1.0, noise_seed: int = 0) -> Tensor:
    """Run the generator on latents with one label. `noise_seed` fixes whatever it draws by itself."""
    generator, z, labels = model.generator, z.to(model.device), labels_for(model, label, len(z))
    with private_randomness(noise_seed, model.device):
        if truncation != 1 and isinstance(generator, Truncatable) and callable(generator.truncated):
            return generator.truncated(z, labels, truncation).cpu()
        return samples_of(generator, z * truncation, labels).cpu()


def draw(model: Model, latent: Latent, truncation: float = 1.0) -> Tensor:
    """A batch of one: kernels round differently at other batch sizes, and a latent must give one image."""
    if latent.is_style:
        return synthesize(model, to_styles(model, latent, truncation))
    return generate(model, latent.code, latent.label, truncation, latent.noise_seed)


def write_samples(
    model: Model,
    seeds: list[int],
    out: Path,
    wanted: Wanted = None,
    truncation: float = 1.0,
    grid: bool = False,
    latent_files: Sequence[Path] = (),
) -> int:
    """Write `seed-000000.png` and so on, or `samples.npy` for data that is not images. Returns their number."""
    chosen = model.description.choose(wanted)
    stored = read_latents(model, latent_files, chosen)
    count = len(stored) + len(seeds)
    if grid:
        require_images(model, "--grid")
        if count > MOST_IN_GRID:
            raise UserError(f"A grid holds up to {MOST_IN_GRID:,} images, not {count:,}. Leave out --grid or seeds.")
        require_room(count, model.description.item_shape[1:], "Leave out --grid or seeds.")

    columns = (None if stored else class_columns(model, count, chosen)) or math.ceil(math.sqrt(count))
    target = model.field("target")
    sheet = Sheet(math.ceil(count / columns), columns, target.shape[1:], target.shape[0]) if grid else None

    def samples(task: console.Task) -> Iterator[tuple[str, Tensor]]:
        for place, latent in enumerate(chain(stored, (seeded(model, seed, chosen) for seed in seeds))):
            yield latent.name, (sample := draw(model, latent, truncation)[0])
            if sheet:
                sheet.paste(to_picture(sample), *divmod(place, columns))
            task.advance()

    with output_folder(out) as folder, console.progress("Sampling", count) as task:
        target.write_all(samples(task), count, folder.file)
        if sheet:
            folder.save_png(sheet.picture, "grid.png")
    return count


def class_columns(model: Model, count: int, chosen: Choice) -> int | None:
    """A column for each class, where that gives a grid of reasonable shape."""
    classes = len(model.description.class_names)
    return classes if chosen is None and classes <= count <= 2 * classes**2 and count % classes == 0 else None


def require_images(model: Model, purpose: str) -> None:
    if not model.description.is_images:
        raise UserError(
            f"{purpose} is for images, and this model makes other data. `gan-ddp sample` saves that as .npy."
        )
