"""Moving each image's pixels by a random amount of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.distributed.draws import Draws


def translation(images: Tensor, draws: Draws) -> Tensor:
    """Shift by up to an eighth of each side, and fill with zeros."""
    height, width = images.shape[2:]
    down, across = round(height / 8), round(width / 8)
    top, left = random_pixel(draws, 2 * down + 1, 2 * across + 1)
    rows, columns = top + torch.arange(height, device=images.device), left + torch.arange(width, device=images.device)
    source = rows[:, :, None] * (width + 2 * across) + columns[:, None, :]
    return take_pixels(F.pad(images, [across, across, down, down]), source)


def take_pixels(images: Tensor, source: Tensor) -> Tensor:
    """Fill each output pixel from the flat position that `source` (N x H x W) gives for it."""
    index = source.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, index).unflatten(2, source.shape[1:])


def random_pixel(draws: Draws, height: int, width: int) -> tuple[Tensor, Tensor]:
    """A row and a column (N x 1 each), from one draw."""
    row, column = draws.integers(math.lcm(height, width), 2, 1).unbind(1)
    return row % height, column % width
