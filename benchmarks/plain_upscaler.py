"""The adversarial stage of the recipe `compact` as BasicSR would run it: spandrel's net, and stock layers.

It has the recipe's losses and precision, one G forward a step, and an average. Its batch is made once.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.utils import spectral_norm

from gan_ddp.config.schema import Config
from gan_ddp.models.ops import pixel_losses
from gan_ddp.training.machine import Precision

_TAPS = {"conv1_2": 2, "conv2_2": 7, "conv3_3": 14, "conv4_3": 21, "conv5_3": 28}


def stand_ins(folder: Path) -> list[str]:
    """Overrides for that stage on made-up photos and VGG weights, which cost the same and need no download."""
    np.save(folder / "photos.npy", np.random.default_rng(0).integers(0, 256, (32, 256, 256, 3), np.uint8))
    features = _vgg()
    for weight in features.parameters():
        nn.init.normal_(weight, 0, (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.01)
    torch.save(features.state_dict(prefix="features."), folder / "vgg16.pth")
    return [f"data.source={folder / 'photos.npy'}", f"task.weights={folder / 'vgg16.pth'}", "train.pretrain_steps=0"]


def _vgg() -> nn.Sequential:
    return torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        levels = list(pairwise(width * 2**level for level in range(4)))
        self.first, self.last = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, 1, 3, 1, 1)
        self.down = nn.ModuleList(spectral_norm(nn.Conv2d(*level, 4, 2, 1, bias=False)) for level in levels)
        later = [*((wide, narrow) for narrow, wide in levels[::-1]), (width, width), (width, width)]
        self.later = nn.ModuleList(spectral_norm(nn.Conv2d(*each, 3, 1, 1, bias=False)) for each in later)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = F.leaky_relu(self.first(x), 0.2, True), []
        for conv in self.down:
            skips.append(x)
            x = F.leaky_relu(conv(x), 0.2, True)
        for conv in self.later[:3]:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2, mode="bilinear")), 0.2, True) + skips.pop()
        for conv in self.later[3:]:
            x = F.leaky_relu(conv(x), 0.2, True)
        return self.last(x)


def steps(config: Config, size: int, precision: Precision, wrap: Callable[[nn.Module], nn.Module]) -> Iterator[Tensor]:
    """G's loss after each step on `size` pairs, without end. `wrap` puts a net on its device."""
    from spandrel.architectures.Compact import Compact

    task, width, device = config.task.arguments, config.model.args["width"], precision.device
    bare = Compact(num_feat=width, upscale=task["scale"])
    G, D, average = wrap(bare), wrap(UNet(width)), deepcopy(bare).requires_grad_(False)
    vgg = _vgg()[: max(_TAPS.values()) + 1].requires_grad_(False)
    vgg.load_state_dict({key: torch.load(task["weights"])[f"features.{key}"] for key in vgg.state_dict()})
    vgg.to(device)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device).view(2, 3, 1, 1)
    optimizers = {net: torch.optim.Adam(net.parameters(), 1e-4, (0.9, 0.99)) for net in (G, D)}
    targets = torch.rand(size, 3, *[config.data.resolution] * 2, device=device)
    inputs = F.avg_pool2d(targets, task["scale"])

    def features(x: Tensor) -> Iterator[Tensor]:
        x = (x - mean) / deviation
        for index, layer in enumerate(vgg):
            x = layer(x)
            if index in _TAPS.values():
                yield x.clone()

    def descend(net: nn.Module, loss: Tensor) -> None:
        optimizers[net].zero_grad()
        loss.backward()
        optimizers[net].step()

    while True:
        D.requires_grad_(False)
        with getattr(D, "no_sync", nullcontext)(), precision.autocast():
            fakes = G(inputs)
            loss = task["adversarial"] * F.softplus(-D(fakes)).mean()
            for name in ("charbonnier", "ms_ssim", "color"):
                loss = loss + task[name] * getattr(pixel_losses, name)(2 * fakes.float() - 1, 2 * targets - 1)
            for layer, ours, wanted in zip(_TAPS, features(fakes), features(targets), strict=True):
                loss = loss + task["perceptual"] * task["layers"][layer] * F.l1_loss(ours, wanted)
        descend(G, loss)
        D.requires_grad_(True)
        with precision.autocast():
            d_loss = F.softplus(-D(targets)).mean() + F.softplus(D(fakes.detach())).mean()
        descend(D, d_loss)
        torch._foreach_lerp_(list(average.parameters()), [each.detach() for each in bare.parameters()], 0.001)
        yield loss
