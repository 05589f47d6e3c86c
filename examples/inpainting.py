"""Your own task: filling a hole in an image, against a discriminator that judges patches.

python train.py task.name=examples.inpainting:Inpainting model.name=examples.inpainting:build
"""

from dataclasses import replace

import torch
from torch import nn

import gan_ddp


class Inpainting(gan_ddp.Task):
    def __init__(self, hole: float = 0.4, l1: float = 20.0):
        super().__init__()
        self.hole, self.l1 = hole, l1

    def prepare(self, G, batch):
        places = batch.draws.uniform(2, 1).unbind(1)  # The same on any number of ranks.
        sides = zip(batch.reals.shape[2:], places, strict=True)
        lines = [(torch.arange(side, device=at.device) - at * (1 - self.hole) * side) / side for side, at in sides]
        rows, columns = ((each >= 0) & (each < self.hole) for each in lines)
        mask = rows[:, None, :, None] & columns[:, None, None, :]
        return replace(batch, condition=batch.reals.masked_fill(mask, 0), extras={"mask": mask})

    def generate(self, G, batch):
        mask = batch.extras["mask"]
        return torch.where(mask, G(torch.cat([batch.condition, mask], 1)), batch.condition)

    def discriminate(self, D, samples, batch):
        return D(torch.cat([batch.condition, samples], 1))

    def generator_terms(self, scene):
        return {"l1": self.l1 * (scene.fakes - scene.reals).abs().mean()}

    def metrics(self, outputs, batch):
        return {"l1": (outputs - batch.reals).abs().mean((1, 2, 3))}


def build(resolution, channels, num_classes, width: int = 32):
    def layer(kind, *args, **options):
        return nn.Sequential(kind(*args, **options), nn.LeakyReLU(0.2))

    G = nn.Sequential(
        layer(nn.Conv2d, channels + 1, width, 4, 2, 1),
        layer(nn.Conv2d, width, 2 * width, 4, 2, 1),
        *(layer(nn.Conv2d, 2 * width, 2 * width, 3, padding=reach, dilation=reach) for reach in (1, 2)),
        layer(nn.ConvTranspose2d, 2 * width, width, 4, 2, 1),
        nn.ConvTranspose2d(width, channels, 4, 2, 1),
        nn.Tanh(),
    )
    D = nn.Sequential(
        layer(nn.Conv2d, 2 * channels, width, 4, 2, 1),
        layer(nn.Conv2d, width, 2 * width, 4, 2, 1),
        nn.Conv2d(2 * width, 1, 3, padding=1),  # A logit for each patch.
    )
    return G, D
