"""Precision and recall (Kynkaanniemi et al., 2019), and density and coverage (Naeem et al., 2020).

All four ask which samples of one set fall in balls around the other's, each reaching to its centre's k-th neighbour.
Distances exist one tile at a time, and the ranks share the rows.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.sharing import share_rows

# Each pair of metrics keeps the k of its own paper.
PRECISION_NEIGHBOUR, DENSITY_NEIGHBOUR = 3, 5
_TILE = 1024


def neighbour_metrics(real: Tensor, fake: Tensor, group: Group, stop: Callable[[], bool] = bool) -> dict[str, float]:
    """All ranks call this with the same features."""
    real_radii, fake_radii = _squared_radii(real, group, stop), _squared_radii(fake, group, stop)
    fake_hits = torch.zeros(len(fake), 1, dtype=torch.int64, device=fake.device)

    def look_around(rows: slice) -> Tensor:
        """For each real sample, how many fake balls hold it and how many fakes its own ball holds."""
        counts = torch.zeros(len(real[rows]), 2, dtype=torch.int64, device=real.device)
        for columns, distances in _tiles(real[rows], fake):
            fake_hits[columns, 0] += (distances <= real_radii[rows, :1]).any(dim=0)
            counts[:, 0] += (distances <= fake_radii[columns, 0]).count_nonzero(dim=1)
            counts[:, 1] += (distances < real_radii[rows, 1:]).count_nonzero(dim=1)
        return counts

    counts = share_rows(look_around, (len(real), 2), torch.int64, _TILE, group, "Comparing samples", stop)
    balls_around_real, fakes_in_ball = counts.unbind(dim=1)
    return {
        "precision": int(group.sum_(fake_hits).count_nonzero()) / len(fake),
        "recall": int(balls_around_real.count_nonzero()) / len(real),
        "density": int(fakes_in_ball.sum()) / (min(DENSITY_NEIGHBOUR, len(real) - 1) * len(fake)),
        "coverage": int(fakes_in_ball.count_nonzero()) / len(real),
    }


def _squared_radii(features: Tensor, group: Group, stop: Callable[[], bool]) -> Tensor:
    """N x 2: the squared radius of each sample's ball for precision and recall, and for density and coverage."""
    places = [min(k, len(features) - 1) for k in (PRECISION_NEIGHBOUR, DENSITY_NEIGHBOUR)]

    def measure(rows: slice) -> Tensor:
        # Place 0 is the sample itself.
        nearest = [_smallest(distances, places[-1] + 1) for _, distances in _tiles(features[rows], features)]
        return _smallest(torch.cat(nearest, dim=1), places[-1] + 1)[:, places]

    radii = share_rows(measure, (len(features), 2), torch.float64, _TILE, group, "Finding neighbours", stop)
    return radii.to(features.device)


def _smallest(distances: Tensor, count: int) -> Tensor:
    return distances.topk(min(count, distances.shape[1]), largest=False).values


def _tiles(rows: Tensor, others: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Squared distances from `rows` to one block of `others` after another."""
    rows = rows.double()  # The expansion below cancels too many digits for float32.
    row_norms = rows.square().sum(dim=1, keepdim=True)
    for start in range(0, len(others), _TILE):
        columns = slice(start, start + _TILE)
        block = others[columns].double()
        yield columns, torch.addmm(block.square().sum(dim=1), rows, block.T, alpha=-2).add_(row_norms).clamp_(min=0)
