"""Opening the same data on all ranks."""

from collections.abc import Callable
from typing import TypeVar

from gan_ddp.data.training_set import TrainingSet
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError

Data = TypeVar("Data", bound=TrainingSet)


def open_on_all_ranks(open_here: Callable[[], Data], source: str, group: Group) -> Data:
    """Each node's first rank downloads and decodes, and then the others find its work done."""
    first = group.together(lambda: open_here() if group.local_rank == 0 else None)
    data = group.together(lambda: open_here() if first is None else first)
    views = group.gather((len(data), data.fingerprint))
    for rank, view in enumerate(views):
        if view != views[0]:
            raise UserError(
                f"Ranks 0 and {rank} see different data in '{source}': {views[0][0]:,} and {view[0]:,} items, "
                f"fingerprints {views[0][1][:8]} and {view[1][:8]}. Give every node the same files."
            )
    return data
