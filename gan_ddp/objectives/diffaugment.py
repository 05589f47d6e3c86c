"""The three transforms of DiffAugment (Zhao et al., 2020). Each is affine in the pixels."""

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
    """Shift by up to an eighth of the side, and fill with zeros."""
    side = images.shape[-1]
    reach = round(side / 8)
    rows, columns = (draws.integers(2 * reach + 1, 2, 1) + torch.arange(side, device=images.device)).unbind(1)
    source = rows[:, :, None] * (side + 2 * reach) + columns[:, None, :]
    return take_pixels(F.pad(images, [reach] * 4), source)


def cutout(images: Tensor, draws: Draws) -> Tensor:
    """Zero a square of half the side, centred anywhere in the image."""
    return images * ~random_square(images, draws)


def take_pixels(images: Tensor, source: Tensor) -> Tensor:
    """Fill each output pixel from the flat position that `source` (N x H x W) gives for it."""
    index = source.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, index).unflatten(2, source.shape[1:])


def random_square(images: Tensor, draws: Draws) -> Tensor:
    """A mask (N x 1 x H x W) that is true in a square of half the side."""
    side = images.shape[-1]
    distance = torch.arange(side, device=images.device) + 0.5 - draws.integers(side + 1, 2, 1)
    rows, columns = (distance.abs() < side / 4).unbind(1)
    return rows[:, None, :, None] & columns[:, None, None, :]


TRANSFORMS = {"color": color, "translation": translation, "cutout": cutout}
