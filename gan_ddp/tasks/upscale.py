"""From a small image to a larger one (Wang et al., arXiv:1809.00219)."""

from typing import Any, Literal

from torch import Tensor
from torch.nn.functional import interpolate, l1_loss

from gan_ddp.config.schema import DataConfig, NonNegative, PositiveCount
from gan_ddp.data import TrainingSet, open_crops
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene


class Upscale(FidelityTask):
    """`layers` gives the perceptual loss's VGG layers with their weights."""

    def __init__(
        self,
        scale: PositiveCount = 4,
        degradation: Literal["bicubic", "realistic"] = "bicubic",
        turns: bool = True,
        l1: NonNegative = 0.01,
        perceptual: NonNegative = 1.0,
        adversarial: NonNegative = 0.005,
        layers: dict[str, NonNegative] | None = None,
        backbone: Backbone = "vgg19",
        weights: str | None = None,
    ) -> None:
        if scale < 2:
            raise UserError("task.scale must be 2 or more. For pairs of one size, set task.name=translate.")
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self.scale, self.degradation, self.turns = scale, degradation, turns
        self.l1, self.perceptual, self.adversarial = l1, perceptual, adversarial
        self.features = Perceptual(self.backbone, layers, weights=weights) if perceptual and self.backbone else None

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_crops(config, group, dataset, self.scale, self.degradation, self.turns)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        return super().adapt(data, batch_size) | {"scale": self.scale}

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        return {"pretraining_l1": _l1(scene)}

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        terms = {"l1": self.l1 * _l1(scene)}
        if self.features is not None:
            terms["perceptual"] = self.perceptual * self.features(scene.fakes, scene.reals).mean()
        return terms

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float:
        return self.adversarial

    def baseline(self, batch: Batch) -> Tensor:
        # With `antialias`, torch's bicubic has a = -0.5, as the papers' does.
        return interpolate(batch.condition, batch.reals.shape[2:], mode="bicubic", antialias=True)


def _l1(scene: Scene) -> Tensor:
    """The papers' weights are for pixels in [0, 1]."""
    return l1_loss(scene.fakes, scene.reals) / 2
