"""The images and sounds that a user's callback logs, in the form that the journal takes."""

from numbers import Real
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from gan_ddp.data.fields.field import Sound
from gan_ddp.data.images.decoding import decode_whole
from gan_ddp.data.pixels import first_colours, to_float, to_uint8
from gan_ddp.errors import UserError
from gan_ddp.storage.runs.pictures import make_grid


def as_picture(image: Any) -> Tensor:
    """As uint8 C x H x W. A batch becomes a grid."""
    values = _copied(decode_whole(image) if isinstance(image, PIL.Image.Image) else image)
    batch = values[(None,) * (4 - values.ndim)]
    batch = batch.movedim(-1, 1) if batch.shape[1] > 4 else batch
    is_known = values.is_floating_point() or values.dtype == torch.uint8
    if not (is_known and values.numel() and 2 <= values.ndim <= 4 and batch.shape[1] <= 4):
        raise UserError(
            f"log_image cannot show {_described(image, values)}. "
            "Give a PIL image, or C x H x W or a batch of those, as floats from -1 to 1 or as uint8."
        )
    batch = first_colours(batch if batch.is_floating_point() else to_float(batch))
    return make_grid(batch) if len(batch) > 1 else to_uint8(batch[0])


def as_sound(samples: Any, rate: Any) -> Sound:
    values = _copied(samples)
    if not (values.is_floating_point() and values.numel() and values.squeeze().ndim == 1):
        raise UserError(
            f"log_sound cannot play {_described(samples, values)}. Give one channel, as floats from -1 to 1."
        )
    if not (isinstance(rate, Real) and 1 <= float(rate) <= 2**30):
        raise UserError(f"log_sound has the rate {rate!r}. Give the samples a second, such as 22050.")
    return Sound(values.flatten(), round(float(rate)))


def _copied(value: Any) -> Tensor:
    """It is written later in the step, and the callback may have changed it by then. Empty, if it holds no numbers."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    try:
        return torch.from_numpy(np.asarray(value).copy())
    except (TypeError, ValueError, RuntimeError):
        return torch.empty(0)


def _described(given: Any, values: Tensor) -> str:
    return f"{values.dtype} of shape {tuple(values.shape)}" if values.numel() else f"this {type(given).__name__}"
