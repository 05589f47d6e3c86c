"""Signs that training has gone wrong in one of the two ways that GANs are known for."""

import torch
from torch import Tensor, nn

from gan_ddp.data import TrainingSet
from gan_ddp.evaluation.extractors import pixels
from gan_ddp.evaluation.sampling import Probe, labels_like, spread_indices
from gan_ddp.tasks.generate import Generate
from gan_ddp.tasks.task import Task

_SAMPLES = 256
_FEWEST_REAL_SAMPLES = 64
_SAMPLES_A_REGION = 16
_LEAST_SPACING, _LEAST_REACH = 0.2, 0.5

_COLLAPSE_ADVICE = (
    "If the next sample grids look no more varied, go back to an earlier checkpoint and try a lower "
    "optim.generator.lr, a larger train.batch_size, or an R1 penalty in loss.regularizers."
)


def collapse_warning(
    generator: nn.Module,
    data: TrainingSet,
    num_classes: int,
    device: torch.device,
    task: Task | None = None,
    batch_size: int = 16,
) -> str | None:
    """A message if an eval-mode generator makes near copies of a few samples, or misses most of the data."""
    if len(data) < _FEWEST_REAL_SAMPLES:  # So few samples are a few modes themselves.
        return None
    batches = [data.fetch(part.tolist()) for part in spread_indices(len(data), _SAMPLES).split(batch_size)]
    real = torch.cat(
        [pixels(data.target.to_net(items, torch.float32), data.is_images) for items, _ in batches]
    ).double()
    labels = labels_like(torch.cat([labels for _, labels in batches]), len(real)) if num_classes else None
    probe = Probe(Generate() if task is None else task, data, device)

    def fake_features(start: int) -> Tensor:
        batch, _ = probe.outputs(generator, len(real), slice(start, min(start + batch_size, len(real))), labels)
        return pixels(data.target.as_saved(batch), data.is_images).cpu()

    fake = torch.cat([fake_features(start) for start in range(0, len(real), batch_size)]).double()
    if (spacing := _spacing(fake)) < _LEAST_SPACING * _spacing(real):
        return (
            "The generator may have collapsed: its samples are near copies of each other, "
            f"{spacing / _spacing(real):.0%} as far apart as real ones. {_COLLAPSE_ADVICE}"
        )
    if (reach := _reach(real, fake)) < _LEAST_REACH:
        return (
            f"The generator may have collapsed to a few modes: its samples come near only {reach:.0%} of the data. "
            f"{_COLLAPSE_ADVICE}"
        )
    return None


def _spacing(features: Tensor) -> float:
    """The median distance from a sample to its nearest neighbour."""
    return torch.cdist(features, features).fill_diagonal_(torch.inf).amin(dim=1).median().item()


def _reach(real: Tensor, fake: Tensor) -> float:
    """Divide the space by k-means on the real samples. What share of them is in regions that fakes visit?"""
    centres = real[::_SAMPLES_A_REGION].clone()
    for _ in range(10):
        regions = torch.cdist(real, centres).argmin(dim=1)
        for region in regions.unique():
            centres[region] = real[regions == region].mean(dim=0)
    reals, fakes = (torch.cdist(side, centres).argmin(dim=1).bincount(minlength=len(centres)) for side in (real, fake))
    visited = fakes > reals / 4  # A stray sample or two does not count.
    return int(reals[visited].sum()) / len(real)


class DominanceWatch:
    """Notices a discriminator that has won outright, and says so once each time it happens.

    A healthy one may well rank nearly every pair rightly. One that has won also has no loss left to learn from.
    """

    LEAST_ACCURACY, MOST_LOSS, LOGGED_STEPS = 0.999, 0.02, 8

    def __init__(self) -> None:
        self._streak = 0

    def update(self, scores: dict[str, float]) -> str | None:
        accuracy, loss = scores["score/accuracy"], scores["loss/d"]
        # A Wasserstein critic's loss goes below zero instead, and its gradients stay useful.
        has_won = accuracy >= self.LEAST_ACCURACY and abs(loss) <= self.MOST_LOSS
        self._streak = self._streak + 1 if has_won else 0
        if self._streak != self.LOGGED_STEPS:
            return None
        return (
            f"The discriminator has won outright for {self._streak} logged steps (its loss is {loss:.2g}; it scores "
            f"real samples {scores['score/real']:.1f} and fakes {scores['score/fake']:.1f}), so the generator learns "
            "little. Try augment.name=ada if the data set is small, an R1 penalty in loss.regularizers, or a lower "
            "optim.discriminator.lr."
        )
