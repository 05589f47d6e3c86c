"""Tiny nets, data and saboteurs, plugged in by import path as a user's would be."""

import gc
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from gan_ddp.storage.runs.checkpoint_writer import CheckpointWriter


class Generator(nn.Module):
    latent_dim = 6

    def __init__(self, norm, noise):
        super().__init__()
        self.noise = noise
        self.layers = nn.Sequential(
            nn.Linear(6, 64),
            nn.Unflatten(1, (4, 4, 4)),
            nn.BatchNorm2d(4) if norm else nn.Identity(),
            nn.SiLU(),
            nn.ConvTranspose2d(4, 1, 4, 2, 1),
            nn.Tanh(),
        )

    def forward(self, z, labels=None):
        return self.layers(z + self.noise * torch.randn_like(z) if self.training else z)


class Discriminator(nn.Module):
    def __init__(self, norm, spare):
        super().__init__()
        first, second = nn.Conv2d(1, 4, 4, 2, 1), nn.Conv2d(4, 4, 3, 1, 1)
        middle = [nn.utils.parametrizations.spectral_norm(second), nn.BatchNorm2d(4)] if norm else [second]
        self.layers = nn.Sequential(first, nn.SiLU(), *middle, nn.SiLU(), nn.Flatten(), nn.Linear(64, 1))
        self.never_used = nn.Linear(2, 2) if spare else None

    def forward(self, x, labels=None):
        return self.layers(x).squeeze(1)


def build(resolution, channels, num_classes, norm: bool = False, noise: float = 0.0, spare: bool = False):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        return Generator(norm, noise), Discriminator(norm, spare)


def build_translator(resolution, channels, num_classes):
    layers = nn.Conv2d(channels, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, channels, 1), nn.Tanh()
    return nn.Sequential(*layers), nn.Sequential(nn.Conv2d(2 * channels, 4, 4, 2, 1), nn.ReLU(), nn.Conv2d(4, 1, 1))


def build_collapsed(resolution, channels, num_classes):
    generator, discriminator = build(resolution, channels, num_classes)
    nn.init.zeros_(generator.layers[0].weight)
    return generator, discriminator


class Viewer(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x.view(len(x), -1))


def build_with_views(resolution, channels, num_classes):
    generator = nn.Sequential(nn.Linear(6, 3 * 8 * 8), nn.Unflatten(1, (3, 8, 8)))
    generator.latent_dim, generator.forward = 6, lambda z, labels=None: nn.Sequential.forward(generator, z)
    return generator, Viewer(3 * 8 * 8, 1)


def build_with_stock_sync_norm(resolution, channels, num_classes):
    return tuple(map(nn.SyncBatchNorm.convert_sync_batchnorm, build(resolution, channels, num_classes, norm=True)))


class Stripes(torch.utils.data.Dataset):
    """8x8 images that are bright above and dark below."""

    def __init__(self, count: int = 50, seed: int = 0):
        noise = torch.randn(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
        self.images = (128 + 75 * self.pattern() + 12 * noise).clamp(0, 255).byte()

    @staticmethod
    def pattern():
        return torch.tensor([1.0] * 4 + [-1.0] * 4).view(1, 8, 1).expand(1, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], index % 3


def distance_from_stripes(images):
    """About 0.6 for an untrained generator, and near 0 for one that has learned."""
    return (images.mean(0) - Stripes.pattern() * 75 / 127.5).abs().mean().item()


class Kill:
    """A callback that kills its rank after a step, once."""

    def __init__(self, step, marker):
        self.step, self.marker = step, Path(marker)

    def on_step(self, run):
        if run.step == self.step and run.rank == 0 and not self.marker.exists():
            self.marker.touch()
            _let_checkpoints_land()
            os.kill(os.getpid(), signal.SIGKILL)


class Saboteur(nn.Module):
    """A regulariser that adds nothing, but does its `deed` on some ranks, from one step to another."""

    def __init__(self, deed: str, first: int, last: int = 0, ranks: tuple[int, ...] = (0,), once: str = ""):
        super().__init__()
        self.deed, self.steps, self.once = deed, range(first, (last or first) + 1), once
        self.active = int(os.environ.get("RANK", 0)) in ranks

    def forward(self, scene):
        nothing = scene.logits("real").sum() * 0
        position = scene.batch.draws.position
        if len(position) == 1 or position[1] not in self.steps:  # The trial has no step.
            return nothing
        if not self.active:
            if self.deed == "infinity":
                scene.logits_of(scene.reals)  # Under fsdp, all ranks must call D alike.
            return nothing
        if self.once:
            if Path(self.once).exists():
                return nothing
            Path(self.once).touch()
        if self.deed == "infinity":
            scene.logits_of(scene.reals * torch.inf)  # Spoils batch norm's statistics too.
            return scene.logits("real").sum() * torch.inf
        if self.deed == "drift":
            next(scene.nets["discriminator"].parameters()).data += 1e-6
        elif self.deed == "dawdle":
            time.sleep(0.05)
        else:
            _let_checkpoints_land()
            os.kill(os.getpid(), getattr(signal, self.deed))
        return nothing


def _let_checkpoints_land():
    """So that what is on disk at the time of a signal does not depend on the disk's speed."""
    for writer in gc.get_objects():
        if type(writer) is CheckpointWriter:
            writer.wait()


def sabotage(deed, first, last=0, ranks=(0,), once=""):
    entry = f"name: 'toys:Saboteur', deed: {deed}, first: {first}, last: {last}, ranks: {list(ranks)}, once: '{once}'"
    return f"loss.regularizers.saboteur={{{entry}}}"
