"""The perceptual distance between images: L1 on features (arXiv:1603.08155), or LPIPS (arXiv:1801.03924)."""

from importlib.metadata import distribution
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.errors import UserError, suggest
from gan_ddp.models.backbones import build_backbone, imagenet_statistics
from gan_ddp.models.ops.convolution import widen

_LPIPS_LAYERS = ("relu1_2", "relu2_2", "relu3_3", "relu4_3", "relu5_3")
_DEFAULT_LAYERS = {"l1": ("conv5_4",), "lpips": _LPIPS_LAYERS}
_UNIFORM_CHANNEL_WEIGHT = 0.1  # About the mean of the learned ones.
_SMALLEST_SIDE = 32


class Perceptual(nn.Module):
    """A frozen distance. `layers` maps VGG's layer names to weights; other backbones give their stage of like depth.

    "lpips" has the paper's learned channel weights on "vgg16", for which they were learned, and else uniform ones.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: str,
        layers: dict[str, float] | None = None,
        distance: Literal["l1", "lpips"] = "l1",
        weights: str | None = None,
    ) -> None:
        super().__init__()
        if distance not in _DEFAULT_LAYERS:
            raise UserError(f"Unknown perceptual distance '{distance}'. {suggest(distance, _DEFAULT_LAYERS)}")
        self.distance, self.layers = distance, layers or dict.fromkeys(_DEFAULT_LAYERS[distance], 1.0)
        self.backbone = build_backbone(backbone, list(self.layers), weights)
        is_learned = (backbone, distance) == ("vgg16", "lpips") and self.layers.keys() <= set(_LPIPS_LAYERS)
        self.learned = nn.ParameterDict(_learned_channel_weights() if is_learned else {})
        for name, values in zip(("mean", "deviation"), imagenet_statistics(), strict=True):
            self.register_buffer(name, values)
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """One distance a sample, for images in [-1, 1]. A single target serves the whole batch."""
        if images.shape[1] not in (1, 3):  # Colours go first. What is left over, such as alpha, is seen in grey.
            parts = [3] * (images.shape[1] // 3) + [1] * (images.shape[1] % 3)
            return torch.stack([*map(self, images.split(parts, 1), targets.split(parts, 1))]).mean(dim=0)
        with torch.no_grad():
            wanted = self._features(targets)
        found, distances = self._features(images), []
        for (layer, weight), gain, a, b in zip(self.layers.items(), self.backbone.gains, found, wanted, strict=True):
            if self.distance == "l1":
                distances.append(weight * gain * widen(a - b).abs().mean(dim=(1, 2, 3)))
            else:
                by_channel = (_unit_length(a) - _unit_length(b)).square().mean(dim=(2, 3))
                channel_weights = self.learned.get(layer, _UNIFORM_CHANNEL_WEIGHT)
                distances.append(weight * (by_channel * channel_weights).sum(dim=1))
        return torch.stack(distances).sum(dim=0)

    def _features(self, images: Tensor) -> list[Tensor]:
        x = (images.to(self.mean.dtype) - self.mean) / self.deviation
        if min(x.shape[2:]) < _SMALLEST_SIDE:
            x = F.interpolate(x, [max(side, _SMALLEST_SIDE) for side in x.shape[2:]], mode="bilinear")
        return self.backbone(x.contiguous(memory_format=torch.channels_last))


def _unit_length(features: Tensor) -> Tensor:
    features = widen(features)
    return features * (features.square().sum(dim=1, keepdim=True) + 1e-10).rsqrt()


def _learned_channel_weights() -> dict[str, Tensor]:
    path = distribution("torchmetrics").locate_file("torchmetrics/functional/image/lpips_models/vgg.pth")
    state = torch.load(str(path), map_location="cpu", weights_only=True)
    return {layer: state[f"lin{index}.model.1.weight"].flatten() for index, layer in enumerate(_LPIPS_LAYERS)}
