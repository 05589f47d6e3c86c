"""Sample grids and PNG files."""

import math
from pathlib import Path
from typing import BinaryIO

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gan_ddp.data import to_uint8


def make_grid(images: Tensor, columns: int | None = None) -> Tensor:
    """Lay N x C x H x W images in [-1, 1] out as one uint8 C x H x W picture, about square by default."""
    # torchvision's make_grid would do, but importing torchvision adds seconds to every launch.
    columns = columns or math.ceil(math.sqrt(len(images)))
    cells = F.pad(to_uint8(images.detach().float()).cpu(), (1, 1, 1, 1, 0, 0, 0, -len(images) % columns))
    return cells.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def side_by_side(panels: list[Tensor]) -> Tensor:
    """Each sample's panels in turn, with the size and the channels of the largest."""
    channels, *size = (max(panel.shape[axis] for panel in panels) for axis in (1, 2, 3))
    alike = [F.interpolate(panel.float(), size).expand(-1, channels, -1, -1) for panel in panels]
    return torch.stack(alike, 1).flatten(0, 1)


def save_png(picture: Tensor, path: Path | BinaryIO) -> None:
    """Write a uint8 C x H x W picture."""
    Image.fromarray(picture.cpu().permute(1, 2, 0).squeeze(2).numpy()).save(path, format="PNG")
