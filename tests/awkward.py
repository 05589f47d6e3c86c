"""Nets and parts that do all that `fully_shard` and checkpointing dislike."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.randn(1, 16))  # Fewer rows than ranks.

    def forward(self, count):
        return self.value.expand(count, -1)


class Generator(nn.Module):
    latent_dim = 6

    def __init__(self):
        super().__init__()
        self.constant, self.never_called = Constant(), nn.Linear(6, 16)
        self.gain = nn.Parameter(torch.ones(()))
        self.changes_its_input = nn.Sequential(nn.SiLU(inplace=True), nn.Linear(16, 16))
        self.gives_a_view = nn.Sequential(
            nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 16), nn.Unflatten(1, (4, 4))
        )
        self.first, self.tied, self.called_and_read = (nn.Linear(16, 16) for _ in range(3))
        self.tied.weight = self.first.weight
        self.last = nn.Linear(16, 64)

    def forward(self, z):
        x = self.constant(len(z)) + self.gain * F.linear(z, self.never_called.weight, self.never_called.bias)
        x = self.gives_a_view(self.changes_its_input(x)).mul_(2).flatten(1)
        x = self.called_and_read(self.tied(self.first(x).tanh())) @ self.called_and_read.weight
        return self.last(x).view(-1, 1, 8, 8).tanh()


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(1, 4, 4, 2, 1).requires_grad_(False)
        self.older_norm = nn.utils.spectral_norm(nn.Conv2d(4, 4, 3, 1, 1))
        layers = nn.utils.spectral_norm(nn.Conv2d(4, 4, 3, 1, 1, bias=False)), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)
        self.twice = nn.Sequential(*layers)
        self.penalised, self.score, self.never_used = nn.Linear(64, 8), nn.Linear(8, 1), nn.Linear(2, 2)

    def forward(self, x):
        x = self.twice(self.twice(self.older_norm(self.backbone(x))))
        return self.score(F.leaky_relu(self.penalised(x.flatten(1))))


def build(resolution=8, channels=1, num_classes=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return Generator(), Discriminator()


class Decay(nn.Module):
    """Reads a weight from outside the net, and has one of its own."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(()))

    def forward(self, scene):
        return (scene.nets["discriminator"].penalised.weight - self.centre).square().sum() * scene.reals.mean().abs()


class ThreadedPenalty(nn.Module):
    """On a GPU, backward has a thread of its own. The nodes that it records are then numbered apart, and run last."""

    input_gradients = ("real",)

    def forward(self, scene):
        scene.verdict("real")
        with ThreadPoolExecutor(1) as thread:
            penalty = thread.submit(scene.input_gradient, "real").result().square().mean()
        return 50 * penalty + scene.logits_of(scene.reals / 2).mean() / 10  # And one more forward after it.


PARTS = [f"loss.regularizers.{name.lower()}.name=awkward:{name}" for name in ("Decay", "ThreadedPenalty")]
