"""Between the bytes that images are stored in and the [-1, 1] that the nets work in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn


def to_float(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Map 0..255 to [-1, 1]. Half precision is rounded once, at the end."""
    exact = torch.promote_types(dtype, torch.float32)
    return images.to(exact, copy=True).div_(127.5).sub_(1).to(dtype)


def to_uint8(images: Tensor) -> Tensor:
    """Map [-1, 1] to the nearest of 0..255, clipping what lies outside."""
    return images.detach().float().add(1).mul_(127.5).nan_to_num_().round_().clamp_(0, 255).to(torch.uint8)


def are_pictures(samples: Tensor) -> bool:
    return samples.ndim == 4 and samples.shape[1] in (1, 3)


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
