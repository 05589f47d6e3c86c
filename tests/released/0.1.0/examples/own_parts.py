"""Your own loss and regulariser.

    python train.py loss.name=examples.own_parts:SmoothedLabels loss.smoothing=0.2 \
        loss.regularizers.drift.name=examples.own_parts:Drift loss.regularizers.drift.weight=0.01
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus


class SmoothedLabels:
    """The non-saturating loss, with a target a little below 1 for real samples."""

    def __init__(self, smoothing: float = 0.1) -> None:
        self.target = 1 - smoothing

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(real, torch.full_like(real, self.target)) + softplus(fake).mean()

    def generator(self, real: Tensor | None, fake: Tensor) -> Tensor:
        return softplus(-fake).mean()


class Drift(nn.Module):
    """Keeps D's scores for real samples near zero."""

    def __init__(self, weight: float = 0.001) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, scene: Any) -> Tensor:
        return self.weight * scene.logits("real").square().mean()
