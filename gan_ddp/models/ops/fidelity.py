"""How close images are to their targets. Both are N x C x H x W in [-1, 1], and are scored as their files would be."""

import torch
from torch import Tensor

from gan_ddp.data.pixels import to_levels

HIGHEST_PSNR = 100.0  # Keeps the mean over a set finite when one image is exact.
_LUMA = (65.481, 128.553, 24.966)
_WINDOW, _SIGMA = 11, 1.5
_MEAN_FLOOR, _VARIANCE_FLOOR = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def psnr(images: Tensor, targets: Tensor) -> Tensor:
    """Each sample's peak signal-to-noise ratio in dB, over all its channels and pixels."""
    return _psnr(*_levels(images, targets))


def _psnr(first: Tensor, second: Tensor) -> Tensor:
    error = (first - second).square().mean(dim=(1, 2, 3))
    return (10 * torch.log10(255**2 / error)).clamp(max=HIGHEST_PSNR)


def ssim(images: Tensor, targets: Tensor) -> Tensor:
    """Each sample's structural similarity (Wang et al., 2004): the mean over channels and the places where the
    Gaussian window fits. Along a side under 11 pixels, the window is cut to that side."""
    return _ssim(*_levels(images, targets))


def _ssim(first: Tensor, second: Tensor) -> Tensor:
    first, second = first - 128, second - 128  # Smaller squares lose less when variances are taken from them.
    mean_1, mean_2 = _local_mean(first), _local_mean(second)
    variances = _local_mean(first.square() + second.square()) - (mean_1.square() + mean_2.square())
    covariance = _local_mean(first * second) - mean_1 * mean_2
    mean_1, mean_2 = mean_1 + 128, mean_2 + 128
    luminance = (2 * mean_1 * mean_2 + _MEAN_FLOOR) / (mean_1.square() + mean_2.square() + _MEAN_FLOOR)
    structure = (2 * covariance + _VARIANCE_FLOOR) / (variances + _VARIANCE_FLOOR)
    return (luminance * structure).mean(dim=(1, 2, 3))


def on_luma(images: Tensor, targets: Tensor, border: int) -> dict[str, Tensor]:
    """PSNR and SSIM as in papers on upscaling: on BT.601's luma, less a border. Grey and bands stay as they are."""
    border = min(border, (min(images.shape[2:]) - 1) // 2)
    pair = [
        each[:, :, border : each.shape[2] - border, border : each.shape[3] - border]
        for each in _levels(images, targets)
    ]
    if images.shape[1] == 3:
        weights = pair[0].new_tensor(_LUMA).view(3, 1, 1) / 255
        pair = [16 + (weights * each).sum(1, keepdim=True) for each in pair]
    return {"psnr_y": _psnr(*pair), "ssim_y": _ssim(*pair)}


def _levels(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """An image is rounded to 8 bits if its target has no more. The slices of a volume count as channels."""
    if images.ndim not in (4, 5) or images.shape != targets.shape:
        raise ValueError(f"Expected two N x C x H x W of one shape, not {tuple(images.shape)}, {tuple(targets.shape)}.")
    first, second = (to_levels(each).clamp_(0, 255).flatten(1, -3) for each in (images, targets))
    is_shallow = ((second - second.round()).abs() < 1e-3).flatten(1).all(1).view(-1, 1, 1, 1)
    return torch.where(is_shallow, first.round(), first), torch.where(is_shallow, second.round(), second)


def _local_mean(values: Tensor) -> Tensor:
    """Sums of shifted copies: a convolution would be rounded by autocast and TF32."""
    for axis in (2, 3):
        taps = min(_WINDOW, values.shape[axis])
        offsets = torch.arange(taps, dtype=torch.float64, device="cpu") - (taps - 1) / 2
        weights = torch.softmax(-offsets.square() / (2 * _SIGMA**2), dim=0).tolist()
        shifted = values.unfold(axis, taps, 1).unbind(-1)
        values = torch.zeros_like(shifted[0])
        for copy, weight in zip(shifted, weights, strict=True):
            values.add_(copy, alpha=weight)
    return values
