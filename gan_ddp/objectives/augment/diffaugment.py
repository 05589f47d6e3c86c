"""The three transforms of DiffAugment (Zhao et al., 2020). Each is affine in the pixels."""

from collections.abc import Callable

import torch
from torch import Tensor

from gan_ddp.distributed.draws import Draws
from gan_ddp.models.ops.shifting import random_pixel, translation


def color(images: Tensor, draws: Draws) -> Tensor:
    """Brightness in [-0.5, 0.5], saturation in [0, 2] and contrast in [0.5, 1.5]."""
    brightness, saturation, contrast = draws.uniform(3, 1, 1, 1).to(images).unbind(1)
    grey = images.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    saturated = torch.lerp(grey, images, 2 * saturation)
    return torch.lerp(level, saturated, contrast + 0.5) + (brightness - 0.5)


def cutout(images: Tensor, draws: Draws, size: float = 0.5) -> Tensor:
    """Zero a box that spans the share `size` of each side, centred anywhere in the image."""
    return images * ~random_box(images, draws, size)


def random_box(images: Tensor, draws: Draws, size: float = 0.5) -> Tensor:
    """A mask (N x 1 x H x W) that is true in a box that spans the share `size` of each side."""
    height, width = images.shape[2:]
    rows, columns = (
        (torch.arange(side, device=images.device) + 0.5 - centre).abs() < side * size / 2
        for side, centre in zip((height, width), random_pixel(draws, height + 1, width + 1), strict=True)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


TRANSFORMS: dict[str, Callable[[Tensor, Draws], Tensor]] = {
    "color": color,
    "translation": translation,
    "cutout": cutout,
}
