"""The three transforms of DiffAugment (Zhao et al., 2020). Each is affine in the pixels."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.distributed.draws import Draws


def color(images: Tensor, draws: Draws) -> Tensor:
    """Brightness in [-0.5, 0.5], saturation in [0, 2] and contrast in [0.5, 1.5]."""
    brightness, saturation, contrast = draws.uniform(3, 1, 1, 1).to(images).unbind(1)
    grey = images.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    saturated = torch.lerp(grey, images, 2 * saturation)
    return torch.lerp(level, saturated, contrast + 0.5) + (brightness - 0.5)


def translation(images: Tensor, draws: Draws) -> Tensor:
    """Shift by up to an eighth of each side, and fill with zeros."""
    height, width = images.shape[2:]
    down, across = round(height / 8), round(width / 8)
    top, left = _random_pixel(draws, 2 * down + 1, 2 * across + 1)
    rows, columns = top + torch.arange(height, device=images.device), left + torch.arange(width, device=images.device)
    source = rows[:, :, None] * (width + 2 * across) + columns[:, None, :]
    return take_pixels(F.pad(images, [across, across, down, down]), source)


def cutout(images: Tensor, draws: Draws, size: float = 0.5) -> Tensor:
    """Zero a box that spans the share `size` of each side, centred anywhere in the image."""
    return images * ~random_box(images, draws, size)


def take_pixels(images: Tensor, source: Tensor) -> Tensor:
    """Fill each output pixel from the flat position that `source` (N x H x W) gives for it."""
    index = source.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, index).unflatten(2, source.shape[1:])


def random_box(images: Tensor, draws: Draws, size: float = 0.5) -> Tensor:
    """A mask (N x 1 x H x W) that is true in a box that spans the share `size` of each side."""
    height, width = images.shape[2:]
    rows, columns = (
        (torch.arange(side, device=images.device) + 0.5 - centre).abs() < side * size / 2
        for side, centre in zip((height, width), _random_pixel(draws, height + 1, width + 1), strict=True)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def _random_pixel(draws: Draws, height: int, width: int) -> tuple[Tensor, Tensor]:
    """A row and a column (N x 1 each), from one draw."""
    row, column = draws.integers(math.lcm(height, width), 2, 1).unbind(1)
    return row % height, column % width


TRANSFORMS: dict[str, Callable[[Tensor, Draws], Tensor]] = {
    "color": color,
    "translation": translation,
    "cutout": cutout,
}
