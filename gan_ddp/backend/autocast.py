"""Asking about autocast, and suspending it, on any device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Suspend autocast on the device of `x`, for small computations that need their digits."""
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()
