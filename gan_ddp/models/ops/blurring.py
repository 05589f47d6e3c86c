"""The filters [1, 2, 1] and [1, 3, 3, 1] along both axes of each channel, in forms that give the same numbers.

Which is fastest depends on the device, so a run chooses at launch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.distributed.global_mean import widen
from gan_ddp.models.ops.blur_filter import Filter


class Call(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    filter: Filter


def by_convolution(x: Tensor, filter: Filter) -> Tensor:
    taps, channels = filter.taps, x.shape[1]
    place = torch.arange(taps, device=x.device)  # Made on the device, as a copy from the host would stall a GPU.
    line = 1 + place * (taps - 1 - place)
    kernel = (line[:, None] * line).to(x.dtype) * (filter.gain / 4 ** (taps - 1))
    return F.conv2d(x, kernel.repeat(channels, 1, 1, 1), None, filter.stride, filter.padding, groups=channels)


def by_slices(x: Tensor, filter: Filter) -> Tensor:
    """A sum of shifted slices, which a compiler fuses."""
    taps, stride = filter.taps, filter.stride
    y = F.pad(widen(x), [filter.padding] * 4)
    for axis in (2, 3):
        length = y.shape[axis] - taps + 1
        shifted = [y[(slice(None),) * axis + (slice(tap, tap + length, stride),)] for tap in range(taps)]
        y = shifted[0]
        for tap in range(1, taps):
            y = torch.add(y, shifted[tap], alpha=math.comb(taps - 1, tap))
    return (y * (filter.gain / 4 ** (taps - 1))).to(x.dtype)


def by_pools(x: Tensor, filter: Filter) -> Tensor:
    """Each 2x2 average adds one tap. A pool's own padding is at most 1, so it is spread over them."""
    pools = filter.taps - 1
    for index in range(pools):
        stride = filter.stride if index == pools - 1 else 1
        x = F.avg_pool2d(x, 2, stride, padding=int(index < filter.padding))
    return x if filter.gain == 1 else x * filter.gain


def by_triton(x: Tensor, filter: Filter) -> Tensor:
    from gan_ddp.models.ops.blurring_triton import blur

    return blur(x, *filter)


Form = Callable[[Tensor, Filter], Tensor]
FORMS: dict[str, Form] = {"convolution": by_convolution, "slices": by_slices, "pools": by_pools, "triton": by_triton}
_in_use: list[Form] = [by_convolution]  # Not a context variable: CUDA runs backward on threads of its own.


def apply_filter(x: Tensor, filter: Filter) -> Tensor:
    return _in_use[-1](x, filter)


@contextmanager
def using(form: str | Form) -> Iterator[None]:
    _in_use.append(FORMS[form] if isinstance(form, str) else form)
    try:
        yield
    finally:
        _in_use.pop()


@contextmanager
def recording() -> Iterator[list[Call]]:
    calls: list[Call] = []

    def note(x: Tensor, filter: Filter) -> Tensor:
        calls.append(Call(x.shape, x.dtype, filter))
        return by_convolution(x, filter)

    with using(note):
        yield calls
