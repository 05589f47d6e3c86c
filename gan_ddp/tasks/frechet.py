"""The Fréchet distance in a frozen net's features, as a loss for G (Yang et al., arXiv:2604.28190).

Its gradient draws each feature to where the optimal transport between the two Gaussians would put it, so that is how it
is written: a squared error to a detached target. No gradient then passes a matrix root.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gan_ddp.backend.autocast import without_autocast
from gan_ddp.distributed.global_mean import widen
from gan_ddp.models.ops.shifting import translation
from gan_ddp.tasks.batch import Batch

_SIDE, _THUMBNAIL = 96, 8
_MOST_AXES, _MOST_LABEL_AXES = 128, 32
_RIDGE = 0.01  # Of the mean variance. It is added to both covariances.
_MEMORY_OF_MEANS, _MEMORY_OF_POINTS = 512, 160  # In images, each of which has one mean and many points.
_ROOT_ITERATIONS = 16


class FrechetLoss(nn.Module):
    """Sums a term for a thumbnail, and two for each of D's `taps`: one over images' means, and one over all points.

    Labels stand beside the means, so that G has to follow them (DeVries et al., arXiv:1907.08175).
    """

    def __init__(self, D: Any, reals: Iterable[Batch], num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        sums: list[Tensor] = []
        with torch.no_grad():
            for batch in reals:
                products = [_products(each) for each in self._features(D, batch.reals, batch)]
                sums = [a + b for a, b in zip(sums, products, strict=True)] if sums else products
        labels = 0 if batch.labels is None else num_classes
        taps = len(sums) // 2
        over_means = [_Term(each, labels, _MEMORY_OF_MEANS) for each in sums[: taps + 1]]
        over_points = [_Term(each, 0, _MEMORY_OF_POINTS) for each in sums[taps + 1 :]]
        self.terms = nn.ModuleList(over_means + over_points).to(batch.reals.device, batch.reals.dtype)

    def forward(self, D: Any, fakes: Tensor, batch: Batch) -> Tensor:
        features = self._features(D, fakes, batch)
        with without_autocast(fakes):
            return torch.stack([term(each, batch) for term, each in zip(self.terms, features, strict=True)]).sum()

    def _features(self, D: Any, images: Tensor, batch: Batch) -> list[Tensor]:
        """Each is images x points x channels."""
        shifted = translation(images, batch.draws.fork("frechet"))  # Or G would learn the grid of the net's strides.
        points = [widen(tap).flatten(2).mT for tap in D.taps(shifted, _SIDE)]
        means = [F.adaptive_avg_pool2d(images, _THUMBNAIL).flatten(1), *(each.mean(1) for each in points)]
        if (labels := batch.labels) is not None:
            if labels.ndim == 1:
                labels = labels[:, None] == torch.arange(self.num_classes, device=labels.device)
            means = [torch.cat([each, labels.to(each.dtype)], 1) for each in means]
        return [each[:, None] for each in means] + points


class _Term(nn.Module):
    """Works along the reals' principal axes, where their mean is 0 and their covariance is diagonal."""

    origin: Tensor
    axes: Tensor
    deviations: Tensor
    mean: Tensor  # This and the next are the fakes' running moments.
    covariance: Tensor
    seen: Tensor

    def __init__(self, products: Tensor, labels: int, memory: int) -> None:
        super().__init__()
        self.memory = memory
        moments = products / products[-1, -1]
        origin = moments[-1, :-1]
        covariance = moments[:-1, :-1] - origin.outer(origin)
        count = len(origin) - labels
        axes = _principal_axes(covariance[:count, :count], _MOST_AXES)
        if labels:  # Whatever their units, they weigh as much as the features do.
            own, scale = covariance[count:, count:], covariance.diag()[count:]
            scale = torch.where(scale > 1e-14 * origin[count:] ** 2, scale.rsqrt(), 0)
            beside = scale[:, None] * _principal_axes(scale[:, None] * own * scale, _MOST_LABEL_AXES)
            axes = torch.block_diag(axes, beside * (axes.shape[1] / beside.shape[1]) ** 0.5)
        variances, turn = torch.linalg.eigh(axes.T @ covariance @ axes)
        self.register_buffer("origin", origin.clone())
        self.register_buffer("axes", axes @ turn)
        self.register_buffer("deviations", (variances.clamp(min=0) + _RIDGE).sqrt())
        self.register_buffer("mean", torch.zeros(len(turn)))
        self.register_buffer("covariance", torch.zeros(turn.shape))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        """Its value is the distance over the reals' variance. Its gradient is that of the distance over itself."""
        x = (features - self.origin) @ self.axes
        with torch.no_grad():
            centred = self._observe(x, batch)
            eye = torch.eye(len(self.mean), device=x.device, dtype=torch.float64)
            ridge = _RIDGE + 1e-6 * self.covariance.trace()  # Rounding must leave no eigenvalue below 0.
            fake, real = self.covariance.double() + ridge * eye, self.deviations.double()
            root, inverse_root = _roots(real[:, None] * fake * real, eye)
            variance = real.square().sum()
            distance = self.mean.square().sum() + fake.trace() + variance - 2 * root.trace()
            target = centred @ (real[:, None] * inverse_root * real).to(x.dtype)
        error = (x - target).square().sum(2).mean() / distance.clamp(min=1e-4 * variance).to(x.dtype)
        return error - error.detach() + (distance / variance).to(x.dtype)

    def _observe(self, x: Tensor, batch: Batch) -> Tensor:
        """Blend the batch into the running moments, and give each image's points less the mean of the other images.

        The running mean lags, which would make G swing. A mean with the image in it would shrink G's variety.
        """
        images, own = len(x) * batch.group.size, x.mean(1, keepdim=True)
        mean = batch.mean(own)
        centred = x - mean + (own - mean) / max(images - 1, 1)
        products = centred.flatten(0, 1).double().T @ (x - mean).flatten(0, 1).double() / x.shape[:2].numel()
        self.seen.copy_((self.seen + images).clamp(max=max(self.memory, images)))
        self.mean.lerp_(mean[0], images / self.seen)
        self.covariance.lerp_(batch.mean((products + products.T).to(x.dtype)[None] / 2), images / self.seen)
        return centred


def _products(features: Tensor) -> Tensor:
    """With a 1 after the channels, one matrix holds the sums of products, the sums and the count."""
    rows = F.pad(features.flatten(0, 1).double(), (0, 1), value=1)
    return rows.T @ rows


def _principal_axes(covariance: Tensor, most: int) -> Tensor:
    """As columns, scaled so that the mean variance along them is 1."""
    variances, axes = torch.linalg.eigh(covariance)
    return axes[:, -most:] * variances[-most:].mean().clamp(min=1e-6).rsqrt()


def _roots(matrix: Tensor, eye: Tensor) -> tuple[Tensor, Tensor]:
    """The square root and its inverse, by Newton-Schulz: `eigh` would make the host wait for a GPU.

    Stretching the eigenvalues, which lie between `least` and 1, halves the iterations (Chen and Chow, 2014).
    """
    scale, least = matrix.norm(), 1e-11
    root, inverse_root = matrix / scale, eye
    for _ in range(_ROOT_ITERATIONS):
        stretch = 3 / (1 + least**0.5 + least)
        step = stretch**0.5 * (1.5 * eye - stretch / 2 * inverse_root @ root)
        root, inverse_root = root @ step, step @ inverse_root
        least *= stretch * (3 - stretch * least) ** 2 / 4
    return root * scale.sqrt(), inverse_root / scale.sqrt()
