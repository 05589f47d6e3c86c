"""Data sets, generators and extractors whose right scores are known. Run as a script, it is one rank of a job."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import TrainingSet, to_float
from gan_ddp.data.fields import Array, Image, Label
from gan_ddp.distributed.world import join_world
from gan_ddp.errors import UserError
from gan_ddp.evaluation.evaluator import Evaluator


class Items(TrainingSet):
    def __init__(self, items, labels=None, class_names=(), fingerprint="items"):
        self.items = items
        self.labels = torch.zeros(len(items), dtype=torch.int64) if labels is None else labels
        kind = Image if items.dtype == torch.uint8 else Array
        self.fields = {"target": kind(tuple(items.shape[1:])), "label": Label(names=tuple(class_names))}
        self.fingerprint = fingerprint

    def __len__(self):
        return len(self.items)

    def samples(self, indices, seeds=None):
        return {"target": self.items[indices], "label": self.labels[indices]}


def random_images(count, seed=0, shape=(3, 8, 8)):
    return torch.randint(256, (count, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def points(count, seed=0):
    return torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))


class Replay(nn.Module):
    """Picks one of some stored samples by the latent, and adds noise from the global generator."""

    latent_dim = 1

    def __init__(self, items, noise=0.0):
        super().__init__()
        self.items, self.noise = to_float(items) if items.dtype == torch.uint8 else items, noise

    def forward(self, z, labels=None):
        picked = self.items[(torch.special.ndtr(z[:, 0]) * len(self.items)).long().clamp(max=len(self.items) - 1)]
        return picked + self.noise * torch.randn_like(picked)


class Recorder(nn.Module):
    """A generator of points that remembers what it was asked for and what it gave."""

    latent_dim = 2

    def __init__(self, first_call_seconds=0.0):
        super().__init__()
        self.outputs, self.labels, self.first_call_seconds = [], [], first_call_seconds

    def forward(self, z, labels=None):
        time.sleep(0 if self.outputs else self.first_call_seconds)
        self.outputs.append(0.5 + z + 0.1 * torch.randn_like(z))
        self.labels += [] if labels is None else labels.tolist()
        return self.outputs[-1]


class Projector(nn.Module):
    """An extractor with random weights, which counts the samples that it sees."""

    seen = 0
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 6)

    def forward(self, batch):
        Projector.seen += len(batch)
        return self.gain * self.layer(batch)


def shared_job():
    """Counts that neither the batch size nor the ranks divide, and more than one tile of distances."""
    config = EvalConfig(features="evaluation_cases:Projector", samples=2101, batch_size=50)
    return config, Items(points(2060), torch.arange(2060) % 3, "abc")


def be_a_rank(out):
    with join_world("cpu", timeout_seconds=4) as group:
        torch.manual_seed(group.rank)
        config, data = shared_job()
        generator = Recorder(first_call_seconds=6 * (group.rank == 1))
        result = {"scores": Evaluator(config, data, Label(names=tuple("abc")), group).evaluate(generator)}
        result["generated"] = torch.cat(generator.outputs).tolist()
        result["scores_from_cache"] = Evaluator(config, data, Label(names=tuple("abc")), group).evaluate(Recorder())
        try:
            weights = str(out / "absent.pth") if group.rank == 2 else None
            Evaluator(config.model_copy(update={"weights": weights}), data, Label(names=tuple("abc")), group)
        except UserError as error:
            result["refusal"] = str(error)
        (out / f"rank-{group.rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]))
