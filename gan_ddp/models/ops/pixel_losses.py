"""Losses between images and their targets. Both are N x C x H x W in [-1, 1]; the values are those for [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gan_ddp.models.ops.convolution import widen, without_autocast

_CHARBONNIER_FLOOR = 1e-3
_WINDOW, _SIGMA = 11, 1.5
_MEAN_FLOOR, _VARIANCE_FLOOR = 0.01**2, 0.03**2
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def l1(images: Tensor, targets: Tensor) -> Tensor:
    return F.l1_loss(images, targets) / 2


def charbonnier(images: Tensor, targets: Tensor) -> Tensor:
    """L1 with a rounded corner (Lai et al., arXiv:1704.03915)."""
    return (((images - targets) / 2).square() + _CHARBONNIER_FLOOR**2).sqrt().mean()


def color(images: Tensor, targets: Tensor) -> Tensor:
    """L1 of JPEG's Cb and Cr, which a change of brightness leaves alone. Grey images have none."""
    if images.shape[1] != 3:
        return images.new_zeros(())
    red, green, blue = ((images - targets) / 2).unbind(1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return ((blue - luma).abs() / 1.772 + (red - luma).abs() / 1.402).mean() / 2


def ms_ssim(images: Tensor, targets: Tensor) -> Tensor:
    """1 less the multi-scale SSIM (Wang et al., 2003) of each channel.

    All five scales need sides of 176. Smaller images have those that the window fits, with weights that sum to 1.
    """
    weights = _SCALE_WEIGHTS[: max((min(images.shape[2:]) // _WINDOW).bit_length(), 1)]
    first, second, factors = widen(images) / 2, widen(targets) / 2, []  # Centred, so that variances keep their digits.
    for scale, weight in enumerate(weights):
        if scale:
            first, second = F.avg_pool2d(first, 2), F.avg_pool2d(second, 2)
        moments = torch.cat([first, second, first.square() + second.square(), first * second], dim=1)
        mean_1, mean_2, squares, product = _local_mean(moments).chunk(4, dim=1)
        variances = squares - mean_1.square() - mean_2.square()
        similarity = (2 * (product - mean_1 * mean_2) + _VARIANCE_FLOOR) / (variances + _VARIANCE_FLOOR)
        if scale == len(weights) - 1:
            mean_1, mean_2 = mean_1 + 0.5, mean_2 + 0.5
            similarity = similarity * (2 * mean_1 * mean_2 + _MEAN_FLOOR) / (mean_1**2 + mean_2**2 + _MEAN_FLOOR)
        # A fractional power has no value below 0, and no slope at it.
        factors.append(similarity.mean((2, 3)).clamp(min=1e-4) ** (weight / sum(weights)))
    return 1 - torch.stack(factors).log().sum(0).exp().mean()  # The gradient of `prod` reads values on the host.


def _local_mean(x: Tensor) -> Tensor:
    taps, channels = min(_WINDOW, *x.shape[2:]), x.shape[1]
    offsets = torch.arange(taps, dtype=x.dtype, device=x.device) - (taps - 1) / 2
    window = torch.softmax(-offsets.square() / (2 * _SIGMA**2), dim=0).repeat(channels, 1, 1, 1)
    with without_autocast(x):
        return F.conv2d(F.conv2d(x, window, groups=channels), window.transpose(2, 3), groups=channels)
