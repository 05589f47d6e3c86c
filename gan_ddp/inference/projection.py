"""Finding the latent whose image is closest to a photo."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp import console
from gan_ddp.contracts import has_style_space, samples_of
from gan_ddp.data.fields.image import to_picture
from gan_ddp.distributed.draws import private_randomness
from gan_ddp.errors import UserError
from gan_ddp.evaluation.sampling import samples_at_once
from gan_ddp.inference.latents import LATENT_FILE, encode_latent, label_of
from gan_ddp.inference.output import output_folder
from gan_ddp.inference.sampling import require_images
from gan_ddp.models.backbones import naming_the_mend
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.storage.description import Choice, Wanted
from gan_ddp.storage.loading import Model

_CANDIDATES, _STARTS = 256, 4
_MOST_STEPS = 1_000_000
_LEARNING_RATE = 0.1
_PRIOR_WEIGHT = 0.2
_PERCEPTUAL_WEIGHT = 1.0


@dataclass(frozen=True)
class Projection:
    image: Tensor
    inputs: dict[str, Tensor]  # Batches of one: `z` or StyleGAN's `w`, and `labels` if G takes them.
    error: float  # Root mean square, in pixel levels of 0 to 255.


def project(
    model: Model,
    target: Tensor,
    label: Choice = None,
    steps: int = 300,
    seed: int = 0,
    perceptual: Perceptual | None = None,
) -> Projection:
    """Descend from the best few of many random latents to a C x H x W image in [-1, 1]."""
    generator: Any = model.generator
    target = target.to(model.device)
    has_styles = has_style_space(generator)
    z, labels = _candidates(model, label, seed)
    with torch.no_grad():
        codes = generator.styles(z, labels) if has_styles else z
    # The search moves in units of the codes' own spread, so that one learning rate suits every model.
    centre, spread = codes.mean(dim=0), codes.std(dim=0).clamp(min=1e-8)

    def render(codes: Tensor, rows: Tensor) -> Tensor:
        with private_randomness(seed, model.device):
            if has_styles:
                return generator.synthesize(codes)
            return samples_of(generator, codes, None if labels is None else labels[rows])

    def distance(images: Tensor) -> Tensor:
        pixels = _mismatch(images, target)
        return pixels if perceptual is None else pixels + _PERCEPTUAL_WEIGHT * perceptual(images, target[None])

    with torch.no_grad():
        batches = torch.arange(len(codes), device=model.device).split(min(samples_at_once(target.shape), 16))
        starts = torch.cat([distance(render(codes[rows], rows)) for rows in batches]).argsort()[:_STARTS]

    position = ((codes[starts] - centre) / spread).requires_grad_()
    optimizer = torch.optim.Adam([position], lr=_LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with console.progress("Projecting", steps) as task:
        for _ in range(steps):
            unlikeliness = position.square().flatten(1).mean(dim=1)
            mismatch = distance(render(centre + spread * position, starts))
            # The second term keeps the latent plausible; the logarithm makes its weight suit images of any contrast.
            loss = (mismatch + 1e-8).log() + _PRIOR_WEIGHT * unlikeliness
            optimizer.zero_grad()
            loss.sum().backward()
            optimizer.step()
            schedule.step()
            task.advance()

    with torch.no_grad():
        found = centre + spread * position
        best = distance(render(found, starts)).argmin()[None]
        image = render(found[best], starts[best])[0]
    inputs = {"w" if has_styles else "z": found[best].cpu().contiguous()}
    if labels is not None:
        inputs["labels"] = labels[starts[best]].cpu()
    return Projection(image.cpu(), inputs, 127.5 * F.mse_loss(image.clamp(-1, 1), target).sqrt().item())


def _candidates(model: Model, chosen: Choice, seed: int) -> tuple[Tensor, Tensor | None]:
    """Random latents, with the chosen label or with each in turn."""
    count = max(_CANDIDATES, len(model.description.class_names) if chosen is None else 0)
    z = torch.randn(count, model.latent_dim, generator=torch.Generator().manual_seed(seed)).to(model.device)
    labels = [label_of(model, row, chosen) for row in range(count)]
    return z, torch.tensor(labels, device=model.device) if model.description.label else None


def _mismatch(images: Tensor, target: Tensor) -> Tensor:
    """Each image's squared error, summed over a pyramid, whose coarse levels settle the layout before the detail."""
    errors = images - target
    # Blacker than black is black once saved.
    levels = [errors.masked_fill((target.abs() >= 1) & (errors * target > 0), 0)]
    while min(levels[-1].shape[2:]) >= 8:
        levels.append(F.avg_pool2d(levels[-1], 2))
    return torch.stack([level.square().mean(dim=(1, 2, 3)) for level in levels]).sum(dim=0)


def write_projection(
    model: Model,
    photo: Path,
    out: Path,
    wanted: Wanted = None,
    steps: int = 300,
    seed: int = 0,
    perceptual: str | None = None,
    perceptual_weights: str | None = None,
) -> Projection:
    """Write `target.png`, `projected.png` and `latent.safetensors`. `perceptual` is a backbone, or "none"."""
    require_images(model, "Projection")
    if not 1 <= steps <= _MOST_STEPS:
        raise UserError(f"--steps is {steps}. Give at least 1, and at most {_MOST_STEPS:,}.")
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed is {seed}. Give 0 to {2**32 - 1}.")
    description = model.description
    label = description.choose(wanted)
    target = model.field("target").read(photo)
    if any(photo.resolve() == (out / name).resolve() for name in ("target.png", "projected.png")):
        raise UserError(f"The results would overwrite {photo}. Choose another --out.")
    with output_folder(out) as folder:
        distance = _perceptual_distance(perceptual, perceptual_weights, model.device)
        projection = project(model, target, label, steps, seed, distance)
        folder.save_png(to_picture(target), "target.png")
        folder.save_png(to_picture(projection.image), "projected.png")
        with folder.file(LATENT_FILE) as file:
            file.write(encode_latent(projection.inputs, seed))
    return projection


def _perceptual_distance(backbone: str | None, weights: str | None, device: torch.device) -> Perceptual | None:
    if backbone == "none":
        return None
    with naming_the_mend("--perceptual-weights takes a local file, and --perceptual another backbone, or none."):
        return Perceptual(backbone or "vgg16", distance="lpips", weights=weights).to(device)
