"""Distances between two sets of features, each N x F, and the Inception Score. All arithmetic is in float64."""

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024
# torch-fidelity's seed and sizes: with them we draw its subsets and splits, and so reproduce its scores.
_SEED = 2020
_KID_SUBSETS, _KID_SUBSET_SIZE = 100, 1000
_SCORE_SPLITS = 10


def frechet_distance(real: Tensor, fake: Tensor) -> float:
    """The squared 2-Wasserstein distance between Gaussians fitted to the two sets (Heusel et al., 2017)."""
    (real_mean, real_covariance), (fake_mean, fake_covariance) = _moments(real), _moments(fake)
    # tr sqrt(A B) = tr sqrt(sqrt(A) B sqrt(A)), whose matrices are symmetric: singular ones need no special care.
    variances, axes = torch.linalg.eigh(real_covariance)
    root = axes * variances.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ fake_covariance @ root).clamp(min=0).sqrt().sum()
    distance = (real_mean - fake_mean).square().sum() + real_covariance.trace() + fake_covariance.trace() - 2 * shared
    return max(distance.item(), 0.0)


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    blocks = features.split(_ROWS_AT_ONCE)
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / len(features)
    scatter = mean.new_zeros(len(mean), len(mean))
    for block in blocks:
        centred = block.double() - mean
        scatter.addmm_(centred.T, centred)
    return mean, scatter / (len(features) - 1)


def kernel_distance(real: Tensor, fake: Tensor) -> float:
    """KID: the unbiased squared MMD under a cubic kernel, averaged over random subsets (Binkowski et al., 2018)."""
    size = min(_KID_SUBSET_SIZE, len(real), len(fake))
    random = np.random.RandomState(_SEED)
    picks = [[random.choice(len(side), size, replace=False) for side in (fake, real)] for _ in range(_KID_SUBSETS)]
    # Subsets of a small set overlap so much that one kernel matrix for all of them is less work than one for each.
    overlapping = max(len(real), len(fake)) ** 2 < _KID_SUBSETS * size**2
    total = 0.0
    for subsets in torch.from_numpy(np.array(picks)).to(real.device).split(_KID_SUBSETS if overlapping else 1):
        fakes, reals = _members(fake, subsets[:, 0]), _members(real, subsets[:, 1])
        within = _kernel_sum(fakes, fakes) + _kernel_sum(reals, reals)
        total += within / (size * (size - 1)) - 2 * _kernel_sum(fakes, reals) / size**2
    return total / _KID_SUBSETS


def _members(features: Tensor, subsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that are in any subset, and a subsets x rows matrix of ones that says in which."""
    rows, places = subsets.unique(return_inverse=True)
    chosen = features[rows].double()
    return chosen, chosen.new_zeros(len(subsets), len(rows)).scatter_(1, places, 1.0)


def _kernel_sum(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> float:
    """The kernel summed over all pairs that share a subset, leaving out a sample paired with itself."""
    (rows, row_in_subset), (columns, column_in_subset) = left, right
    total = 0.0
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        kernel = (rows[block] @ columns.T).div_(rows.shape[1]).add_(1).pow_(3)
        if left is right:
            kernel.diagonal(start).zero_()
        total += ((row_in_subset[:, block] @ kernel) * column_in_subset).sum().item()
    return total


def sliced_wasserstein(real: Tensor, fake: Tensor, directions: int = 256) -> float:
    """The 1-Wasserstein distance between the two sets' projections on a line, averaged over fixed random lines."""
    lines = torch.randn(real.shape[1], directions, generator=torch.Generator().manual_seed(_SEED), dtype=torch.float64)
    lines = (lines / lines.norm(dim=0)).to(real.device)
    # Both quantile functions are staircases. Between two steps of either, the gap between them is constant.
    ticks = len(real) * len(fake)
    edges = torch.cat([torch.arange(0, ticks + 1, len(side), device=real.device) for side in (real, fake)]).unique()
    starts, widths = edges[:-1], edges.diff().double() / ticks
    total = 0.0
    for some in lines.split(64, dim=1):
        real_quantiles = _sorted_projections(real, some)[:, starts // len(fake)]
        fake_quantiles = _sorted_projections(fake, some)[:, starts // len(real)]
        total += ((real_quantiles - fake_quantiles).abs() @ widths).sum().item()
    return total / directions


def _sorted_projections(features: Tensor, lines: Tensor) -> Tensor:
    return torch.cat([lines.T @ block.double().T for block in features.split(_ROWS_AT_ONCE)], dim=1).sort().values


def inception_score(features: Tensor, classifier: Tensor) -> float:
    """exp E[KL(p(y|x) || p(y))], averaged over ten splits (Salimans et al., 2016). `classifier` is classes x F."""
    count = len(features)
    order = torch.from_numpy(np.random.RandomState(_SEED).permutation(count))
    splits = min(_SCORE_SPLITS, count)
    total = 0.0
    for split in range(splits):
        rows = order[split * count // splits : (split + 1) * count // splits]
        chances = (features[rows].double() @ classifier.double().T).softmax(dim=1)
        divergence = torch.special.entr(chances.mean(0)).sum() - torch.special.entr(chances).sum(1).mean()
        total += divergence.exp().item()
    return total / splits
