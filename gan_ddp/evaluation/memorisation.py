"""Is the generator copying its training photos?

A blurred sample is fairly near to every photo. A copy is much nearer to one than to the others.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gan_ddp.data import TrainingSet
from gan_ddp.evaluation.extractors import pixels

MOST_PHOTOS = 10_000  # Each is read once a launch, and larger sets are seldom memorised.
_YARDSTICK = 8  # Which neighbour stands for the others. Not the second, as a photo may be in the data several times.
_COPY_RATIO, _LEAST_SHARE = 0.4, 0.1
_BLOCK, _REAL_PROBES = 64, 512


class Comparison(NamedTuple):
    samples: Tensor  # The most like a copy comes first.
    photos: Tensor  # The nearest to each, mirrored if that is nearer.
    warning: str | None


class NearestPhotos:
    """`pause` is called now and then while the photos are read, and may raise."""

    def __init__(self, data: TrainingSet, pause: Callable[[], object] = bool) -> None:
        self._data, self._pause = data, pause

    def compare(self, samples: Tensor) -> Comparison:
        """`samples` are images in [-1, 1]."""
        samples = samples.detach().float().cpu()
        distances, mirrored = self._distances(self._data.target.as_saved(samples))
        ratios, order = _ratios(distances).sort(stable=True)
        nearest = distances.argmin(dim=1)[order]
        photos = self._data.targets(nearest.tolist())
        photos = torch.where(mirrored[order, nearest].view(-1, 1, 1, 1), photos.flip(3), photos)

        share, warning = _share_of_copies(ratios), None
        if share >= _LEAST_SHARE and share > 2 * self._share_among_photos:
            warning = (
                f"The generator has begun to memorise: {share:.0%} of its samples are near copies of a training photo. "
                "The run's nearest.png shows them side by side. Add photos, or use an earlier checkpoint."
            )
        return Comparison(samples[order], photos, warning)

    @cached_property
    def _features(self) -> Tensor:
        features = []
        for block in torch.arange(len(self._data)).split(_BLOCK):
            self._pause()
            features.append(pixels(self._data.targets(block.tolist())))
        return torch.cat(features)

    @cached_property
    def _share_among_photos(self) -> float:
        """In some data, such as a video's frames, even a new real image would look like a copy."""
        some = self._features[:: -(-len(self._features) // _REAL_PROBES)]
        distances = torch.cdist(some.double(), self._features.double())
        return _share_of_copies(_ratios(distances.masked_fill(distances < 1e-4, distances.max())))

    def _distances(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From each image to each photo, and whether that is the distance to its mirror image."""
        both = torch.stack([torch.cdist(pixels(each), self._features) for each in (images, images.flip(3))])
        distances, side = both.min(dim=0)
        return distances, side.bool()


def _ratios(distances: Tensor) -> Tensor:
    nearest = distances.topk(min(_YARDSTICK, distances.shape[1]), largest=False).values
    return nearest[:, 0] / nearest[:, -1]


def _share_of_copies(ratios: Tensor) -> float:
    return (ratios < _COPY_RATIO).float().mean().item()
