"""Work split over the ranks so that the result does not depend on how many there are."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.distributed.group import Group

_ROWS_A_MESSAGE = 4096
_SECONDS_BETWEEN_MEETINGS = 1.0


class Interrupted(Exception):
    """Raised on all ranks, when one of them was asked to stop."""


def share_rows(
    compute: Callable[[slice], Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    rows_at_once: int,
    group: Group,
    description: str,
    stop: Callable[[], bool] = bool,
) -> Tensor:
    """Fill a table on the CPU, block by block, with `compute(rows)`. Every rank gets all of it.

    The blocks are the same for any number of ranks, and each is computed once, with no padding.
    """
    table = torch.zeros(shape, dtype=dtype)
    count, stride = shape[0], rows_at_once * group.size
    starts = deque(range(group.rank * rows_at_once, count, stride))

    def fill_some_blocks() -> None:
        deadline = time.monotonic() + _SECONDS_BETWEEN_MEETINGS
        while starts and time.monotonic() < deadline and not stop():
            rows = slice(start := starts.popleft(), min(start + rows_at_once, count))
            table[rows] = compute(rows)
            task.advance(min(stride, count - start))

    with console.progress(description, count) as task:
        while group.any(bool(starts)):
            group.together(fill_some_blocks)
            if group.any(stop()):
                raise Interrupted
    for part in table.split(_ROWS_A_MESSAGE):
        group.sum_(part)  # Exact, as all other ranks hold zeros.
    return table


def mean_scores(
    measure: Callable[[int], Mapping[str, Tensor]],
    indices: Sequence[int],
    group: Group,
    stop: Callable[[], bool] = bool,
) -> dict[str, float]:
    """Over items that are measured one at a time."""
    found: dict[int, dict[str, float]] = {}

    def compute(rows: slice) -> Tensor:
        found[rows.start] = {name: value.item() for name, value in measure(indices[rows.start]).items()}
        return torch.zeros(1, 1)

    if not indices:
        return {}
    share_rows(compute, (len(indices), 1), torch.float32, 1, group, "Measuring whole samples", stop)
    scores = [each for some in group.gather(found) for each in some.values()]
    return {name: math.fsum(each[name] for each in scores) / len(scores) for name in scores[0]}
