"""StyleGAN3's signal processing: each layer's band of frequencies, and a leaky ReLU that keeps within it."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.models.generation.pyramid import Pyramid
from gan_ddp.models.generation.stylegan2_layers import SLOPE, clamped
from gan_ddp.models.ops.convolution import widen
from gan_ddp.models.ops.resampling import linear_map

CRITICAL_LAYERS = 2  # The last ones keep all frequencies that the image can hold.
_FIRST_CUTOFF, _FIRST_STOPBAND, _LAST_STOPBAND_RATIO = 2, 2**2.1, 2**0.3
MARGIN = 10  # Pixels around the image, so that its borders do not tell a layer where it is.
_TAPS = 6  # For each pixel of the coarser side of a filter.


class Band(NamedTuple):
    """A feature map as a sampled signal. Frequencies are in cycles for each side of the (nominal) image."""

    cutoff: float
    half_width: float  # Of the filters' way from passing to stopping.
    rate: int
    size: tuple[int, int]


def plan_bands(sizes: Pyramid, layers: int) -> list[Band]:
    """One for each layer's output, and one for the image. Cutoffs and stopbands rise geometrically."""
    side, bands = sizes.nominal_side, []
    for layer in range(layers + 1):
        share = min(layer / (layers - CRITICAL_LAYERS), 1)
        cutoff = _FIRST_CUTOFF * (side / 2 / _FIRST_CUTOFF) ** share
        stopband = _FIRST_STOPBAND * (_LAST_STOPBAND_RATIO * side / 2 / _FIRST_STOPBAND) ** share
        rate = 2 ** math.ceil(math.log2(min(2 * stopband, side)))
        height, width = (each * rate // 4 + 2 * MARGIN * (layer < layers - 1) for each in sizes.base)
        bands.append(Band(cutoff, max(stopband, rate / 2) - cutoff, rate, (height, width)))
    return bands


class FilteredLeakyReLU(nn.Module):
    """Upsample, activate and clamp, then filter out the new frequencies and downsample.

    Its input is `before.size` plus `border`. A `radial` filter treats all directions alike.
    """

    up_filter: Tensor
    down_filter: Tensor

    def __init__(self, before: Band, after: Band, border: int, radial: bool, clamp: float | None) -> None:
        super().__init__()
        rate = 2 * after.rate
        self.up, self.clamp = rate // before.rate, clamp
        spread, needed = (before.size[0] + border - 1 + _TAPS) * self.up, (after.size[0] - 1 + _TAPS) * 2
        self.crop = (spread - needed) // 2
        self.register_buffer("up_filter", low_pass(before, rate), persistent=False)
        self.register_buffer("down_filter", low_pass(after, rate, radial), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        up, down = (self.up_filter * self.up, self.up, self.crop), (self.down_filter, 2, 0)
        x = linear_map(x, partial(_spread, *up), partial(_gather, *up))
        x = clamped(F.leaky_relu(x, SLOPE, inplace=True), self.clamp)
        return linear_map(x, partial(_gather, *down), partial(_spread, *down))


def low_pass(band: Band, rate: int, radial: bool = False) -> Tensor:
    """A Kaiser-windowed filter that sums to 1, for signals at `rate`: a line of taps, or a square if `radial`."""
    count = _TAPS * rate // band.rate
    attenuation = 2.285 * (count - 1) * 4 * math.pi * band.half_width / rate + 7.95  # Kaiser's rules, in decibels.
    excess = max(attenuation - 21, 0)
    beta = 0.1102 * (attenuation - 8.7) if attenuation > 50 else 0.5842 * excess**0.4 + 0.07886 * excess
    window = torch.kaiser_window(count, periodic=False, beta=beta, dtype=torch.float64, device="cpu")
    places = (torch.arange(count, dtype=torch.float64, device="cpu") - (count - 1) / 2) / rate
    if radial:
        radii = places.hypot(places[:, None])
        taps = torch.special.bessel_j1(2 * math.pi * band.cutoff * radii) / radii * window.outer(window)
    else:
        taps = torch.sinc(2 * band.cutoff * places) * window
    return (taps / taps.sum()).float()


def _spread(taps: Tensor, stride: int, crop: int, x: Tensor) -> Tensor:
    """Put zeros between the pixels, filter, and cut `crop` pixels off each edge."""
    y = widen(x) if x.is_cpu else x  # A CPU's kernel for this is ten times slower in half precision.
    for kernel, strides, padding in _passes(y, taps, stride, crop):
        y = F.conv_transpose2d(y, kernel, None, strides, padding, groups=len(kernel))
    return y.to(x.dtype)


def _gather(taps: Tensor, stride: int, crop: int, x: Tensor) -> Tensor:
    """The transpose of `_spread`."""
    for kernel, strides, padding in reversed(_passes(x, taps, stride, crop)):
        x = F.conv2d(x, kernel, None, strides, padding, groups=len(kernel))
    return x


def _passes(x: Tensor, taps: Tensor, stride: int, crop: int) -> list[tuple[Tensor, list[int], list[int]]]:
    """A line of taps runs along the rows and then down the columns."""
    kernel = taps.to(x.dtype).repeat(x.shape[1], 1, 1, 1)
    if taps.ndim == 2:
        return [(kernel, [stride, stride], [crop, crop])]
    return [(kernel, [1, stride], [0, crop]), (kernel.reshape(len(kernel), 1, -1, 1), [stride, 1], [crop, 0])]
