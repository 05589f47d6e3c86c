"""The binomial blur as one Triton kernel. With TRITON_INTERPRET=1 it runs on a CPU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gan_ddp.models.ops.blur_filter import Filter

_BLOCK = 512


@triton.jit
def kernel(
    source: "tl.tensor",
    target: "tl.tensor",
    total: int,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    SCALE: tl.constexpr,
    PADDING: tl.constexpr,
    STRIDE: tl.constexpr,
    SUM_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block of outputs, in channels-last order. The sizes are constants, which makes dividing by them cheap."""
    out_h, out_w = (H + 2 * PADDING - TAPS) // STRIDE + 1, (W + 2 * PADDING - TAPS) // STRIDE + 1
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel, channel = index // C, index % C
    left, top = pixel % out_w * STRIDE - PADDING, pixel // out_w % out_h * STRIDE - PADDING
    first_row = pixel // (out_w * out_h) * H
    result = tl.zeros([BLOCK], SUM_TYPE)
    for i in tl.static_range(TAPS):
        for j in tl.static_range(TAPS):
            y, x = top + i, left + j
            inside = (index < total) & (y >= 0) & (y < H) & (x >= 0) & (x < W)
            value = tl.load(source + ((first_row + y) * W + x) * C + channel, mask=inside, other=0.0)
            result += value.to(SUM_TYPE) * ((1 + i * (TAPS - 1 - i)) * (1 + j * (TAPS - 1 - j)))
    tl.store(target + index, (result * SCALE).to(target.dtype.element_ty), mask=index < total)


def _empty_result(x: Tensor, *filter: Any) -> Tensor:
    size = (*x.shape[:2], *map(Filter(*filter).output_side, x.shape[2:]))
    return torch.empty(size, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@torch.library.custom_op("gan_ddp::blur", mutates_args=())  # As an operator, it shows in a trace.
def blur(x: Tensor, taps: int, gain: float, padding: int, stride: int) -> Tensor:
    x, result = x.contiguous(memory_format=torch.channels_last), _empty_result(x, taps, gain, padding, stride)
    constants = (*x.shape[2:], x.shape[1], taps, gain / 4 ** (taps - 1), padding, stride)
    sum_type = tl.float64 if x.dtype == torch.float64 else tl.float32
    at_once = max(2**30 // max(x.shape[1:].numel(), result.shape[1:].numel()), 1)  # Its offsets have 32 bits.
    for source, target in zip(x.split(at_once), result.split(at_once), strict=True):
        kernel[(triton.cdiv(target.numel(), _BLOCK),)](source, target, target.numel(), *constants, sum_type, _BLOCK)
    return result


blur.register_fake(_empty_result)
