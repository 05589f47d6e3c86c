"""From an image to its partner (Isola et al., arXiv:1611.07004)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from gan_ddp.config.schema import DataConfig, NonNegative
from gan_ddp.data import TrainingSet, open_pairs
from gan_ddp.distributed.group import Group
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene


class Translate(FidelityTask):
    """D sees the input beside the real or the fake target."""

    needs_inputs, restores = True, False

    def __init__(
        self,
        l1: NonNegative = 100.0,
        perceptual: NonNegative = 0.0,
        backbone: Backbone = "vgg16",
        weights: str | None = None,
    ) -> None:
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self.l1, self.perceptual = l1, perceptual

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_pairs(config, group, dataset)

    def discriminate(self, D: Any, samples: Tensor, batch: Batch) -> Any:
        return super().discriminate(D, torch.cat([batch.condition, samples], dim=1), batch)

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        terms = {"l1": self.l1 * l1_loss(scene.fakes, scene.reals)}
        if self.perceptual and self.lpips:
            terms["perceptual"] = self.perceptual * self.lpips(scene.fakes, scene.reals).mean()
        return terms

    def baseline(self, batch: Batch) -> Tensor:
        """The input itself, in grey if the channels differ."""
        given = batch.condition
        return given if given.shape == batch.reals.shape else given.mean(1, keepdim=True).expand_as(batch.reals)
