"""Low-resolution inputs made from targets. Images are H x W x C."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from gan_ddp.data.images.decoding import as_image

Draws = np.random.RandomState
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def shrink(image: np.ndarray, scale: int) -> np.ndarray:
    """MATLAB's `imresize`: Pillow has the same antialiased cubic (a = -0.5), but does not mirror the border."""
    height, width, _ = image.shape
    reach = 2 * scale
    planes = np.pad(image.transpose(2, 0, 1), ((0, 0), (reach, reach), (reach, reach)), "symmetric").astype(np.float32)
    size, box = (width // scale, height // scale), (reach, reach, reach + width, reach + height)
    small = np.dstack([np.asarray(Image.fromarray(p).resize(size, Image.Resampling.BICUBIC, box)) for p in planes])
    return _to_bytes(small) if image.dtype == np.uint8 else small.astype(image.dtype)


@dataclass(frozen=True)
class _Round:
    blur_chance: float
    highest_sigma: float
    resize_chances: tuple[float, float, float]  # Up, down, keep.
    resize_range: tuple[float, float]
    highest_gaussian_noise: float
    highest_poisson_noise: float


# The ranges of Real-ESRGAN (Wang et al., 2021), from its published training options.
_FIRST = _Round(1.0, 3.0, (0.2, 0.7, 0.1), (0.15, 1.5), 30, 3.0)
_SECOND = _Round(0.8, 1.5, (0.3, 0.4, 0.3), (0.3, 1.2), 25, 2.5)


def degrade(image: np.ndarray, scale: int, draws: Draws) -> np.ndarray:
    """Two rounds of blur, resizing, noise and JPEG. The last JPEG comes before or after the final resizing."""
    final = np.array(image.shape[:2]) // scale
    image = _jpeg(_blur_resize_noise(image, np.array(image.shape[:2]), _FIRST, draws), draws)
    image = _blur_resize_noise(image, final, _SECOND, draws)
    jpeg_first = draws.rand() < 0.5
    image = _resize(_jpeg(image, draws) if jpeg_first else image, final, draws)
    if draws.rand() < 0.8:
        image = _filter(image, _sinc(_radius(draws), draws.uniform(np.pi / 3, np.pi)))
    return image if jpeg_first else _jpeg(image, draws)


def _blur_resize_noise(image: np.ndarray, size: np.ndarray, ranges: _Round, draws: Draws) -> np.ndarray:
    if draws.rand() < ranges.blur_chance:
        image = _filter(image, _blur_kernel(ranges.highest_sigma, draws))
    lowest, highest = ranges.resize_range
    factor = draws.choice([draws.uniform(1, highest), draws.uniform(lowest, 1), 1], p=ranges.resize_chances)
    image = _resize(image, np.maximum(size * factor, 1).astype(int), draws)
    is_grey = draws.rand() < 0.4
    if draws.rand() < 0.5:
        shape = (*image.shape[:2], 1) if is_grey else image.shape
        return _to_bytes(image + draws.normal(0, draws.uniform(1, ranges.highest_gaussian_noise), shape))
    light = (image * _LUMA).sum(axis=2, keepdims=True) if is_grey and image.shape[2] == 3 else image
    return _to_bytes(image + (draws.poisson(light) - light) * draws.uniform(0.05, ranges.highest_poisson_noise))


def _radius(draws: Draws) -> int:
    return draws.randint(3, 11)


def _blur_kernel(highest_sigma: float, draws: Draws) -> np.ndarray:
    radius = _radius(draws)
    if draws.rand() < 0.1:
        return _sinc(radius, draws.uniform(np.pi / (3 if radius < 6 else 5), np.pi))
    family, is_stretched = divmod(draws.choice(6, p=[0.45, 0.25, 0.12, 0.03, 0.12, 0.03]), 2)
    sigmas, angle = draws.uniform(0.2, highest_sigma, 2), draws.uniform(-np.pi, np.pi)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    squared = (along / sigmas[0]) ** 2 + (across / sigmas[is_stretched]) ** 2
    if family == 2:  # A plateau.
        return 1 / (1 + squared ** draws.uniform(1, 2))
    power = 1 if family == 0 else draws.uniform(*((0.5, 1) if draws.rand() < 0.5 else (1, 4)))
    return np.exp(-0.5 * squared**power)


def _sinc(radius: int, cutoff: float) -> np.ndarray:
    """An ideal circular low-pass filter, which rings as sharpened photos do."""
    phase = np.maximum(cutoff * np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]), 1e-6)
    return torch.special.bessel_j1(torch.from_numpy(phase)).numpy() / phase


def _filter(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    radius, (height, width, _) = len(kernel) // 2, image.shape
    planes = np.pad(image.transpose(2, 0, 1), ((0, 0), (radius, radius), (radius, radius)), "reflect")
    size = [side + -side % 32 for side in planes.shape[1:]]  # Lengths with small factors transform fastest.
    response = np.fft.rfft2(kernel / kernel.sum(), size).astype(np.complex64)
    # With "ortho", NumPy stays in single precision, which is quicker.
    filtered = np.fft.irfft2(np.fft.rfft2(planes.astype(np.float32), size, norm="ortho") * response, size, norm="ortho")
    return _to_bytes(filtered[:, 2 * radius :, 2 * radius :][:, :height, :width].transpose(1, 2, 0))


def _resize(image: np.ndarray, size: np.ndarray, draws: Draws) -> np.ndarray:
    picture, (height, width) = as_image(image), size.tolist()
    resample = (Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)[draws.randint(3)]
    if resample == Image.Resampling.BOX:
        picture = picture.resize((width, height), resample)
    else:  # Unlike `resize`, this aliases, as cheap resizers do.
        picture = picture.transform((width, height), Image.Transform.EXTENT, (0, 0, *picture.size), resample)
    return np.atleast_3d(np.asarray(picture))


def _jpeg(image: np.ndarray, draws: Draws) -> np.ndarray:
    file = io.BytesIO()
    as_image(image).save(file, "JPEG", quality=draws.randint(30, 96))
    return np.atleast_3d(np.asarray(Image.open(file, formats=["JPEG"])))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)
