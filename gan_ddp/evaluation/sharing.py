"""Work split over the ranks so that the result does not depend on how many there are."""

from collections.abc import Callable

import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.distributed.group import Group

_ROWS_A_MESSAGE = 4096


def share_rows(
    compute: Callable[[slice], Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    rows_at_once: int,
    group: Group,
    description: str,
) -> Tensor:
    """Fill a table on the CPU, block by block, with `compute(rows)`. Every rank gets all of it.

    The blocks are the same for any number of ranks, and each is computed once, with no padding.
    """
    table = torch.zeros(shape, dtype=dtype)
    count, stride = shape[0], rows_at_once * group.size

    def fill_own_blocks() -> None:
        with console.progress(description, count) as task:
            for start in range(group.rank * rows_at_once, count, stride):
                rows = slice(start, min(start + rows_at_once, count))
                table[rows] = compute(rows)
                task.advance(min(stride, count - start))

    group.together(fill_own_blocks)
    for part in table.split(_ROWS_A_MESSAGE):
        group.sum_(part)  # Exact, as all other ranks hold zeros.
    return table
