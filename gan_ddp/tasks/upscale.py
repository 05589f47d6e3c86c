"""From a small or flawed image to a larger or clean one (Wang et al., arXiv:1809.00219)."""

from typing import Any, Literal

from torch import Tensor
from torch.nn.functional import interpolate

from gan_ddp.config.schema import DataConfig, NonNegative, PositiveCount
from gan_ddp.data import TrainingSet, open_crops
from gan_ddp.distributed.group import Group
from gan_ddp.models.ops import pixel_losses
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene

_PIXEL_LOSSES = {name: getattr(pixel_losses, name) for name in ("l1", "charbonnier", "ms_ssim", "color")}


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
        charbonnier: NonNegative = 0.0,
        ms_ssim: NonNegative = 0.0,
        color: NonNegative = 0.0,
    ) -> None:
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self.scale, self.degradation, self.turns = scale, degradation, turns
        self.perceptual, self.adversarial = perceptual, adversarial
        self.l1, self.charbonnier, self.ms_ssim, self.color = l1, charbonnier, ms_ssim, color
        self.features = Perceptual(self.backbone, layers, weights=weights) if perceptual and self.backbone else None

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_crops(config, group, dataset, self.scale, self.degradation, self.turns)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        return super().adapt(data, batch_size) | {"scale": self.scale}

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        name = "charbonnier" if self.charbonnier else "l1"
        return {f"pretraining_{name}": _PIXEL_LOSSES[name](scene.fakes, scene.reals)}

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        terms = {
            name: weight * loss(scene.fakes, scene.reals)
            for name, loss in _PIXEL_LOSSES.items()
            if (weight := getattr(self, name))
        }
        if self.features is not None:
            terms["perceptual"] = self.perceptual * self.features(scene.fakes, scene.reals).mean()
        return terms

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float:
        return self.adversarial

    def baseline(self, batch: Batch) -> Tensor:
        # With `antialias`, torch's bicubic has a = -0.5, as the papers' does.
        return interpolate(batch.condition, batch.reals.shape[2:], mode="bicubic", antialias=True)
