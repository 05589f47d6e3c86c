"""From a small or flawed image to a larger or clean one (Wang et al., arXiv:1809.00219)."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gan_ddp.config.degradations import Degradation
from gan_ddp.config.schema import DataConfig, NonNegative, PositiveCount
from gan_ddp.data import TrainingSet, open_crops
from gan_ddp.data.pixels import to_float, to_levels
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models.ops import pixel_losses
from gan_ddp.models.ops.fidelity import on_luma
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.models.tiling import TiledNet
from gan_ddp.tasks.batch import Batch
from gan_ddp.tasks.fidelity import Backbone, FidelityTask
from gan_ddp.tasks.scene import Scene

_BICUBIC = Degradation()
_LARGEST_AT_ONCE = 1024  # The side of a result. A larger image is scored in tiles, as `apply` would make it.
_PIXEL_LOSSES = {name: getattr(pixel_losses, name) for name in ("l1", "charbonnier", "ms_ssim", "color")}


class Upscale(FidelityTask):
    """`layers` gives the perceptual loss's VGG layers with their weights.

    With `sharpen`, G's own terms aim at sharpened targets, and D still sees the plain ones.
    """

    higher_is_better = (*FidelityTask.higher_is_better, "psnr_y", "ssim_y", "baseline_psnr_y", "baseline_ssim_y")

    def __init__(
        self,
        scale: PositiveCount = 4,
        degradation: Degradation = _BICUBIC,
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
        sharpen: bool = False,
    ) -> None:
        super().__init__(backbone, weights, loss_needs_it=perceptual > 0)
        self.scale, self.turns, self.sharpen = scale, turns, sharpen
        self.degradation = Degradation.model_validate(degradation)
        self.perceptual, self.adversarial = perceptual, adversarial
        self.l1, self.charbonnier, self.ms_ssim, self.color = l1, charbonnier, ms_ssim, color
        self.features = Perceptual(self.backbone, layers, weights=weights) if perceptual and self.backbone else None

    def open_data(self, config: DataConfig, group: Group, dataset: Any) -> TrainingSet:
        return open_crops(config, group, dataset, self.scale, self.degradation, self.turns, sharpen=self.sharpen)

    def adapt(self, data: TrainingSet, batch_size: int) -> dict[str, Any]:
        return super().adapt(data, batch_size) | {"scale": self.scale}

    def pretraining_terms(self, scene: Scene) -> dict[str, Tensor]:
        name = "charbonnier" if self.charbonnier else "l1"
        return {f"pretraining_{name}": _PIXEL_LOSSES[name](scene.fakes, _targets(scene))}

    def generator_terms(self, scene: Scene) -> dict[str, Tensor]:
        terms = {
            name: weight * loss(scene.fakes, _targets(scene))
            for name, loss in _PIXEL_LOSSES.items()
            if (weight := getattr(self, name))
        }
        if self.features is not None:
            terms["perceptual"] = self.perceptual * self.features(scene.fakes, _targets(scene)).mean()
        return terms

    def adversarial_weight(self, scene: Scene, adversarial: Tensor, terms: dict[str, Tensor]) -> float:
        return self.adversarial

    def baseline(self, batch: Batch) -> Tensor:
        # With `antialias`, torch's bicubic has a = -0.5, as the papers' does.
        return interpolate(batch.condition, batch.reals.shape[2:], mode="bicubic", antialias=True)

    def whole_metrics(self, G: Any, batch: Batch) -> dict[str, Tensor]:
        given, most = batch.condition, _LARGEST_AT_ONCE // self.scale
        try:
            net = TiledNet.of(
                G, lambda x: self.infer(G, replace(batch, condition=x.contiguous())), given.shape[1], given.device, most
            )
        except UserError:  # A user's net may take only the size that it trains on.
            return {}
        outputs = torch.stack(
            [torch.from_numpy(net(each.numpy(), np.asarray)) for each in to_levels(given).cpu().movedim(1, -1)]
        )
        plain = on_luma(self.baseline(batch), batch.reals, self.scale)
        scores = on_luma(to_float(outputs.to(given.device)).movedim(-1, 1), batch.reals, self.scale)
        return scores | {f"baseline_{name}": values for name, values in plain.items()}


def _targets(scene: Scene) -> Tensor:
    return scene.batch.extras.get("sharpened", scene.reals)
