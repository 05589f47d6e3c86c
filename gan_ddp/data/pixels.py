"""Between the bytes that images are stored in and the [-1, 1] that the nets work in."""

import torch
from torch import Tensor


def to_float(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Map 0..255 to [-1, 1]. Half precision is rounded once, at the end."""
    exact = torch.promote_types(dtype, torch.float32)
    return images.to(exact, copy=True).div_(127.5).sub_(1).to(dtype)


def to_uint8(images: Tensor) -> Tensor:
    """Map [-1, 1] to the nearest of 0..255, clipping what lies outside."""
    return images.detach().float().add(1).mul_(127.5).nan_to_num_().round_().clamp_(0, 255).to(torch.uint8)


def to_net_input(items: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Images go to [-1, 1] and `channels_last`. A user's floats keep their values."""
    items = items.to(device, non_blocking=True)
    if items.dtype != torch.uint8:
        return items.to(dtype)
    return to_float(items, dtype).contiguous(memory_format=torch.channels_last)
