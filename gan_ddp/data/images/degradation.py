"""Inputs made from targets, as in Real-ESRGAN (Wang et al., arXiv:2107.10833). Images are levels, H x W x C."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from gan_ddp.config.degradations import Blur, Degradation, Filter, Jpeg, Noise, Round
from gan_ddp.data.images.levels import LUMA, by_plane

Draws = np.random.RandomState
_FILTERS = Image.Resampling
_SMOOTH = {"area": _FILTERS.BOX, "lanczos": _FILTERS.LANCZOS, "antialiased": _FILTERS.BICUBIC}
_ALIASING = {"bilinear": _FILTERS.BILINEAR, "bicubic": _FILTERS.BICUBIC, "nearest": _FILTERS.NEAREST}
_SHARPENING_SIGMA, _SHARPENING_RADIUS, _LEAST_DETAIL = 8, 25, 10


def shrink(image: np.ndarray, scale: int) -> np.ndarray:
    """MATLAB's `imresize`: Pillow has the same antialiased cubic (a = -0.5), but does not mirror the border."""
    height, width, _ = image.shape
    reach = 2 * scale
    planes = np.pad(image.transpose(2, 0, 1), ((0, 0), (reach, reach), (reach, reach)), "symmetric").astype(np.float32)
    size, box = (width // scale, height // scale), (reach, reach, reach + width, reach + height)
    small = np.dstack([np.asarray(Image.fromarray(p).resize(size, Image.Resampling.BICUBIC, box)) for p in planes])
    return _like(image, small) if image.dtype == np.uint8 else small.astype(image.dtype)


def sharpen(image: np.ndarray) -> np.ndarray:
    """An unsharp mask that leaves faint detail alone, as that is mostly noise."""
    offsets = np.arange(-_SHARPENING_RADIUS, _SHARPENING_RADIUS + 1)
    kernel, values = np.outer(*[np.exp(-0.5 * (offsets / _SHARPENING_SIGMA) ** 2)] * 2), image.astype(np.float32)
    detail = values - _filter(values, kernel)
    weight = _filter((abs(detail) > _LEAST_DETAIL).astype(np.float32), kernel)
    return _like(image, values + weight * ((values + detail / 2).clip(0, 255) - values))


def degrade(image: np.ndarray, scale: int, settings: Degradation, draws: Draws) -> np.ndarray:
    """Two rounds of blur, resizing, noise and JPEG. The last JPEG comes before or after the final resizing."""
    if settings.is_clean:
        return shrink(image, scale)
    final, first, second = np.array(image.shape[:2]) // scale, settings.first, settings.second
    image = _jpeg(_blur_resize_noise(image, np.array(image.shape[:2]), first, draws), first.jpeg, draws)
    image = _blur_resize_noise(image, final, second, draws)
    jpeg_first = draws.rand() < settings.jpeg_first
    image = _jpeg(image, second.jpeg, draws) if jpeg_first else image
    image = _resize(image, final, second.resize.filters, draws) if second.resize else image
    if draws.rand() < settings.sinc:
        image = _filter(image, _sinc(_radius(draws), draws.uniform(np.pi / 3, np.pi)))
    return image if jpeg_first else _jpeg(image, second.jpeg, draws)


def _blur_resize_noise(image: np.ndarray, size: np.ndarray, stages: Round, draws: Draws) -> np.ndarray:
    if stages.blur and draws.rand() < stages.blur.chance:
        image = _filter(image, _blur_kernel(stages.blur, draws))
    if resize := stages.resize:
        lowest, highest = resize.factor
        keep = min(max(lowest, 1), highest)
        factors = [draws.uniform(keep, highest), draws.uniform(lowest, keep), keep]
        factor = draws.choice(factors, p=[resize.up, resize.down, max(1 - resize.up - resize.down, 0)])
        image = _resize(image, np.maximum(size * factor, 1).astype(int), resize.filters, draws)
    elif image.shape[:2] != tuple(size):
        scale, rest = divmod(image.shape[0], size[0])
        is_whole = not rest and image.shape[1] == scale * size[1]
        image = _like(image, shrink(image, scale)) if is_whole else _resize(image, size, ["antialiased"], draws)
    return _noisy(image, stages.noise, draws) if stages.noise and _happens(stages.noise.chance, draws) else image


def _happens(chance: float, draws: Draws) -> bool:
    return chance == 1 or draws.rand() < chance


def _noisy(image: np.ndarray, noise: Noise, draws: Draws) -> np.ndarray:
    is_grey = draws.rand() < noise.grey
    if draws.rand() < noise.gaussian:
        shape = (*image.shape[:2], 1) if is_grey else image.shape
        return _like(image, image + draws.normal(0, draws.uniform(*noise.sigma), shape))
    light = (image * LUMA).sum(axis=2, keepdims=True) if is_grey and image.shape[2] == 3 else image
    return _like(image, image + (draws.poisson(light) - light) * draws.uniform(*noise.poisson))


def _radius(draws: Draws) -> int:
    return draws.randint(3, 11)


def _blur_kernel(blur: Blur, draws: Draws) -> np.ndarray:
    radius = _radius(draws)
    if draws.rand() < blur.sinc:
        return _sinc(radius, draws.uniform(np.pi / (3 if radius < 6 else 5), np.pi))
    family, is_stretched = divmod(draws.choice(6, p=[0.45, 0.25, 0.12, 0.03, 0.12, 0.03]), 2)
    sigmas, angle = draws.uniform(*blur.sigma, 2), draws.uniform(-np.pi, np.pi)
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
    return _like(image, filtered[:, 2 * radius :, 2 * radius :][:, :height, :width].transpose(1, 2, 0))


def _resize(image: np.ndarray, size: np.ndarray, filters: Sequence[Filter], draws: Draws) -> np.ndarray:
    name, (height, width) = filters[draws.randint(len(filters))], size.tolist()

    def resize(picture: Image.Image) -> Image.Image:
        if name in _SMOOTH:
            return picture.resize((width, height), _SMOOTH[name])
        # Unlike `resize`, this aliases, as cheap resizers do.
        return picture.transform((width, height), Image.Transform.EXTENT, (0, 0, *picture.size), _ALIASING[name])

    return by_plane(image, resize).clip(0, 255)


def _jpeg(image: np.ndarray, jpeg: Jpeg | None, draws: Draws) -> np.ndarray:
    if jpeg is None or not _happens(jpeg.chance, draws):
        return image
    quality = draws.randint(jpeg.quality[0], jpeg.quality[1] + 1)

    def compress(picture: Image.Image) -> Image.Image:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    in_bytes = image if image.dtype == np.uint8 else image.round().astype(np.uint8)
    return by_plane(in_bytes, compress).astype(image.dtype, copy=False)


def _like(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (values.round() if image.dtype == np.uint8 else values).clip(0, 255).astype(image.dtype)
