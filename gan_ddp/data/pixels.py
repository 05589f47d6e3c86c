"""Between the levels that images are stored in and the [-1, 1] that the nets work in."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

_MOST_BANDS_SHOWN = 9


def to_float(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Map 0..255 to [-1, 1]. Half precision is rounded once, at the end."""
    exact = torch.promote_types(dtype, torch.float32)
    return images.to(exact, copy=True).div_(127.5).sub_(1).to(dtype)


def to_levels(images: Tensor) -> Tensor:
    return images.detach().float().add(1).mul_(127.5).nan_to_num_()


def to_uint8(images: Tensor) -> Tensor:
    """Map [-1, 1] to the nearest of 0..255, clipping what lies outside."""
    return to_levels(images).round_().clamp_(0, 255).to(torch.uint8)


def are_pictures(samples: Tensor) -> bool:
    return samples.ndim == 4 and samples.shape[1] in (1, 3)


def first_colours(samples: Tensor) -> Tensor:
    """The first three channels, or the first of two. Of a cut-out, that is the picture on white."""
    return samples[:, : 3 if samples.shape[1] > 2 else 1]


def as_pictures(samples: Tensor) -> Tensor:
    """A volume shows four of its slices, and further channels stand side by side in grey."""
    if samples.ndim == 5:
        samples = _mosaic(samples[:, :, [samples.shape[2] * (2 * at + 1) // 8 for at in range(4)]])
    return samples if are_pictures(samples) else _mosaic(samples[:, None, :_MOST_BANDS_SHOWN])


def _mosaic(planes: Tensor) -> Tensor:
    """From N x C x planes x H x W, in rows of a square."""
    side = math.ceil(math.sqrt(planes.shape[2]))
    cells = F.pad(planes, (0, 0, 0, 0, 0, side**2 - planes.shape[2]), value=-1).unflatten(2, (side, side))
    return cells.transpose(3, 4).flatten(4).flatten(2, 3)


def contiguous_inputs(net: nn.Module) -> AbstractContextManager[Any]:
    """For a net that cannot take `channels_last`. With one channel, only a copy settles which layout a tensor has."""
    return net.register_forward_pre_hook(_in_ordinary_layout)


@contextmanager
def ordinary_layout(net: nn.Module) -> Iterator[None]:
    """For its outputs too, which a user's loss may `view`."""
    with contiguous_inputs(net), net.register_forward_hook(_with_contiguous_output):
        yield


def _with_contiguous_output(_: nn.Module, inputs: object, output: Any) -> Any:
    return apply_to_collection(output, Tensor, Tensor.contiguous, allow_frozen=True)


def _in_ordinary_layout(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    ordinary = torch.contiguous_format
    return tuple(x.clone(memory_format=ordinary) if torch.is_tensor(x) and x.ndim == 4 else x for x in inputs)
