"""Your own model and data: a grid of 25 Gaussians in the plane. Which loss finds them all?

python -m examples.gaussians [key=value ...]
"""

import sys
from itertools import pairwise

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gan_ddp

CENTRES, SPREAD = torch.cartesian_prod(*[torch.linspace(-4, 4, 5)] * 2), 0.05


def points(count: int = 25_000) -> TensorDataset:
    noise = torch.randn(count, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(CENTRES[torch.arange(count) % len(CENTRES)] + SPREAD * noise)


class Generator(nn.Module):
    """The latent all but picks one of many movable anchors. A plain perceptron is slow to learn such jumps."""

    latent_dim = 16

    def __init__(self, anchors: int) -> None:
        super().__init__()
        self.choice, self.jitter = nn.Linear(16, anchors, bias=False), nn.Linear(16, 2, bias=False)
        self.anchors = nn.Parameter(torch.randn(anchors, 2))

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        return 3 * (30 * self.choice(z)).softmax(1) @ self.anchors + 0.05 * self.jitter(z)


class Discriminator(nn.Module):
    takes_parts = True  # No sample affects another, so real and fake can pass together.

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [(nn.Linear(a, b), nn.LeakyReLU(0.2)) for a, b in pairwise([2, width, width, width])]
        self.layers = nn.Sequential(*(layer for pair in hidden for layer in pair), nn.Linear(width, 1))
        for layer in self.layers[::2]:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor, labels: Tensor | None = None, parts: int = 1) -> Tensor:
        return self.layers(x).squeeze(1)


def build(resolution: int, channels: int, num_classes: int, width: int = 64) -> tuple[nn.Module, nn.Module]:
    return Generator(anchors=4 * width), Discriminator(width)


RECIPE = [
    "model.name=examples.gaussians:build",
    "data.source=examples.gaussians:points",
    "optim={generator: {lr: 5e-3, betas: [0, 0.9]}, discriminator: {lr: 5e-3, betas: [0, 0.9]}}",
    "schedule.name=cosine",
    "train={steps: 3000, batch_size: 256, precision: fp32}",
    "log={every: 1000, sample_every: 10000}",
    "eval.every=0",
]
LOSSES = {
    "plain": "loss.name=non_saturating",
    "relativistic": "loss={name: relativistic, regularizers: {r1: {gamma: 0.1}, r2: {gamma: 0.1}}}",
}


def main(overrides: list[str]) -> None:
    for name, loss in LOSSES.items():
        config = gan_ddp.load_config(None, [*RECIPE, loss, *overrides])
        folder = f"run.dir=runs/gaussians-{name}-{config.run.seed}"
        run = gan_ddp.train(gan_ddp.load_config(None, [*RECIPE, loss, *overrides, folder]))
        generator = gan_ddp.load_generator(run, trust_code=True)
        with torch.no_grad():
            samples = generator(torch.randn(10_000, generator.latent_dim, generator=torch.Generator().manual_seed(0)))
        distance, nearest = torch.cdist(samples, CENTRES).min(1)
        hits = nearest[distance < 3 * SPREAD].bincount(minlength=len(CENTRES))
        # A mode counts once it has a quarter of its fair share, within three standard deviations.
        print(f"{name}: {(hits >= 100).sum()} of 25 modes, {hits.sum() / len(samples):.0%} of samples on a mode")
        density = torch.histogramdd(samples, bins=[200, 200], range=[-5, 5, -5, 5]).hist
        Image.fromarray((255 * 0.6**density).byte().numpy()).save(run / "samples.png")


if __name__ == "__main__":
    main(sys.argv[1:])
