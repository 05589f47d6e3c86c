"""Checkpoints of small nets, written without training, and a user's own nets and data."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

from gan_ddp.cli.main import main
from gan_ddp.config.schema import Config
from gan_ddp.models import get_model
from gan_ddp.storage.description import Description
from gan_ddp.storage.loading import Model
from gan_ddp.storage.runs.checkpoint_file import write_checkpoint

PETS = ["cat", "dog", "fox"]


class Nets(NamedTuple):
    generator: nn.Module
    discriminator: nn.Module


def varied_nets(name="dcgan", classes=(), seed=0, channels=3, resolution=16, **args):
    """Nets with no weight at zero and with batch statistics of their own, whose images depend on the latent."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        generator, discriminator = get_model(name, resolution, channels, len(classes), **args)
        for parameter in [*generator.parameters(), *discriminator.parameters()]:
            parameter.add_(0.05 * torch.randn_like(parameter))
        for _ in range(20):
            generator(*inputs(generator, 8, len(classes)))
    return Nets(generator.eval(), discriminator.eval())


def inputs(generator, count, num_classes):
    z = torch.randn(count, generator.latent_dim)
    return (z, torch.arange(count) % num_classes) if num_classes else (z,)


def save_run(folder, name="dcgan", classes=(), step=10, channels=3, **args):
    """Add a checkpoint to a run folder, and return its averaged generator and its discriminator."""
    is_images = not name.startswith("saved_models:")
    args = {"width": 4} | args if is_images else args
    args = {"layers": 3} | args if name.startswith("stylegan3") else args
    nets = varied_nets(name, classes, step, channels, **args)
    data = {"resolution": 16, "channels": channels, "conditional": bool(classes)}
    state = {
        "step": step,
        "config": Config(model={"name": name, "args": args}, data=data).model_dump(),
        "generator": {key: torch.zeros_like(value) for key, value in nets.generator.state_dict().items()},
        "generator_ema": nets.generator.state_dict(),
        "discriminator": nets.discriminator.state_dict(),
        "data": {
            "class_names": list(classes) or ["unused", "labels"],
            "item_shape": (channels, 16, 16) if is_images else (2,),
            "is_images": is_images,
            "fingerprint": "",
        },
    }
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    write_checkpoint(folder / "checkpoints" / f"step-{step:08d}.pt", state)
    return nets


def command(*words):
    return main([str(word) for word in words])


def latent(generator, seed):
    return torch.randn(1, generator.latent_dim, generator=torch.Generator().manual_seed(seed))


def read_png(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def levels(images):
    return (images.detach() * 127.5 + 127.5).round().clamp(0, 255).byte()


class PointGenerator(nn.Module):
    """Takes no labels, and draws noise of its own even in eval mode."""

    latent_dim = 3

    def __init__(self, branching):
        super().__init__()
        self.layer, self.branching = nn.Linear(3, 2), branching

    def forward(self, z):
        if self.branching and z.sum() > 0:
            z = -z
        return self.layer(z) + 0.1 * torch.randn(z.shape[0], 2)


def point_nets(branching: bool = False):
    return PointGenerator(branching), nn.Linear(2, 1)


def point_data():
    return list(torch.randn(100, 2))


def as_model(generator):
    """Any net from images to images, as a loaded model."""
    made, given = ((getattr(generator, name, 3), 16, 16) for name in ("output_channels", "input_channels"))
    shapes = {"resolution": 16, "channels": made[0], "item_shape": made, "input_shape": given, "is_images": True}
    description = Description(
        name="esrgan", args={}, class_names=[], fit="crop", step=0, task={"name": "upscale"}, **shapes
    )
    return Model(generator.eval(), description, torch.device("cpu"))
