"""The transform groups of ADA (Karras et al., 2020).

Each transform has a random amount that is neutral at zero, and each sample keeps its amount with probability p.
So every image takes the same path through the code, whatever p is, and p never has to leave the device.
"""

import math

import torch
from torch import Tensor

from gan_ddp.distributed.draws import Draws
from gan_ddp.models.ops.shifting import take_pixels
from gan_ddp.objectives.augment.ada_warp import warp
from gan_ddp.objectives.augment.diffaugment import random_box


def blit(images: Tensor, draws: Draws, p: Tensor) -> Tensor:
    """Mirror, turn by right angles, and shift by whole pixels, up to an eighth of each side. Nothing is blurred."""
    height, width = images.shape[2:]
    mirror = _sometimes(draws.integers(2, 1), draws, p)
    # A rectangle would not fit its frame after a quarter turn.
    turns = _sometimes(draws.integers(4, 1) if height == width else 2 * draws.integers(2, 1), draws, p)
    down, across = _sometimes(2 * draws.uniform(2, 1) - 1, draws, p).unbind(1)

    rows, columns = _shifted_lines(height, down), _shifted_lines(width, across)
    # A quarter turn is a transposition with one axis reversed; a half turn reverses both.
    rows = torch.where((turns == 1) | (turns == 2), height - 1 - rows, rows)
    columns = torch.where((turns >= 2) ^ (mirror == 1), width - 1 - columns, columns)
    row_stride = torch.where(turns % 2 == 1, 1, width)
    column_stride = width + 1 - row_stride
    return take_pixels(images, (rows * row_stride)[:, :, None] + (columns * column_stride)[:, None, :])


def geometric(images: Tensor, draws: Draws, p: Tensor) -> Tensor:
    """Zoom, rotate, stretch, rotate again, and shift by any fraction of a pixel."""
    p_rotation = 1 - (1 - p).sqrt()  # At least one of the two rotations happens with probability p.
    aspect = images.shape[2] / images.shape[3]
    zoom = _sometimes(0.2 * draws.normal(1, 1), draws, p).to(images).exp2()
    before = _rotation(_sometimes(_angle(draws), draws, p_rotation).to(images), aspect)
    stretch = _sometimes(0.2 * draws.normal(), draws, p).to(images).exp2()
    after = _rotation(_sometimes(_angle(draws), draws, p_rotation).to(images), aspect)
    shift = _sometimes(0.125 * draws.normal(2, 1), draws, p).to(images)

    # The amounts are symmetric about neutral, so they serve as the inverse map: from output to input positions.
    linear = zoom * before @ torch.diag_embed(torch.stack([stretch, 1 / stretch], 1)) @ after
    return warp(images, torch.cat([linear, linear @ (2 * shift)], 2))  # Each side spans 2 units.


def color(images: Tensor, draws: Draws, p: Tensor) -> Tensor:
    """Change brightness and contrast, invert the luma, turn the hue and scale the saturation."""
    brightness = _sometimes(0.2 * draws.normal(1, 1, 1), draws, p).to(images)
    contrast = _sometimes(0.5 * draws.normal(1, 1, 1), draws, p).to(images).exp2()
    luma_sign = 1 - 2 * _sometimes(draws.integers(2, 1, 1, 1), draws, p)
    hue = _sometimes(_angle(draws, 1, 1, 1), draws, p).to(images)
    saturation = _sometimes(draws.normal(1, 1, 1), draws, p).to(images).exp2()

    luma = images.mean(1, keepdim=True) if images.shape[1] == 3 else images  # Other channels have no hue.
    grey = (luma + brightness) * (contrast * luma_sign)
    if images.shape[1] != 3:
        return grey
    chroma = images - luma
    quarter_turned = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)  # Cross product with the grey axis.
    gain = contrast * saturation
    return grey.addcmul(chroma, gain * hue.cos()).addcmul(quarter_turned, gain * hue.sin())


def cutout(images: Tensor, draws: Draws, p: Tensor) -> Tensor:
    """Zero a box of half the height and half the width."""
    return images * ~_sometimes(random_box(images, draws), draws, p)


def _sometimes(amount: Tensor, draws: Draws, p: Tensor) -> Tensor:
    """Each sample's amount with probability p, and zero otherwise."""
    return amount * (draws.uniform(*[1] * (amount.ndim - 1)) < p)


def _angle(draws: Draws, *shape: int) -> Tensor:
    return (2 * draws.uniform(*shape) - 1) * math.pi


def _shifted_lines(side: int, eighths: Tensor) -> Tensor:
    """The row or column that each one is read from, reflected at the border."""
    lines = (torch.arange(side, device=eighths.device) - (eighths * side / 8).round().long()) % (2 * side)
    return torch.minimum(lines, 2 * side - 1 - lines)


def _rotation(angle: Tensor, aspect: float) -> Tensor:
    """Rigid in pixels, though a unit down is `aspect` times as long as a unit across."""
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos, sin * -aspect, sin / aspect, cos], 1).view(-1, 2, 2)


GROUPS = {"blit": blit, "geometric": geometric, "color": color, "cutout": cutout}
