"""The sizes that nets from images to images train at, and the padding by which they take any other."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.config.schema import Resolution, sides, spelled
from gan_ddp.errors import UserError

SMALLEST_SIDE = 16


def checked_sides(
    model: str, resolution: Resolution, num_classes: int, multiple: int = 1, smallest: int = SMALLEST_SIDE
) -> tuple[int, int]:
    """The height and the width, once it is clear that `model` can train on such data."""
    if num_classes:
        raise UserError(
            f"{model} takes no class labels, and was given {num_classes} classes. Set data.conditional=false."
        )
    size, smallest = sides(resolution), round_up(smallest, multiple)
    below = [max(side - side % multiple, smallest) for side in size]
    above = [max(round_up(side, multiple), smallest) for side in size]
    if below != list(size):
        rule = f"at least {smallest}" + (f" and a multiple of {multiple}" if multiple > 1 else "")
        raise UserError(
            f"With these model.args, {model} needs sides that are {rule}, not {spelled(size)}. "
            f"Use {' or '.join(dict.fromkeys(map(spelled, (below, above))))} in data.resolution."
        )
    return size


def round_up(side: int, multiple: int) -> int:
    return (side + multiple - 1) // multiple * multiple


def pad_to_multiple(images: Tensor, multiple: int, least_multiples: int = 1) -> Tensor:
    """Repeat the last row and column. Nothing here branches on the size, so an export keeps it free."""
    counts: list[Any] = [(side + multiple - 1) // multiple for side in images.shape[2:]]
    if least_multiples > 1:
        counts = [torch.sym_max(count, least_multiples) for count in counts]
    below, right = (count * multiple - side for count, side in zip(counts, images.shape[2:], strict=True))
    return F.pad(images, (0, right, 0, below), mode="replicate")


def mirror_to(images: Tensor, size: Sequence[int]) -> Tensor:
    """Pad as spandrel does: mirror below and to the right, and then repeat where the mirror image ends."""
    for axis, side in zip((2, 3), size, strict=True):
        last = images.shape[axis] - 1
        if torch.compiler.is_exporting() or side != last + 1:
            places = last - (torch.arange(side, device=images.device) - last).abs()
            images = images.index_select(axis, places.clamp(min=0))
    return images


def crop_like(outputs: Tensor, inputs: Tensor, scale: int = 1) -> Tensor:
    """Cut off what padding added to `inputs`."""
    height, width = scale * inputs.shape[2], scale * inputs.shape[3]
    if torch.compiler.is_exporting():  # A slice would tie the export to whether its example needed padding.
        rows, columns = (torch.arange(side, device=outputs.device) for side in (height, width))
        return outputs.index_select(2, rows).index_select(3, columns)
    return outputs[:, :, :height, :width]
