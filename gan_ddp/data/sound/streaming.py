"""Passing a signal of any length through a net that sees only so far."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


def overlapped(
    run: Callable[[Tensor], Tensor], blocks: Iterable[Tensor], piece: int, margin: int, scale: int = 1
) -> Iterator[Tensor]:
    """What `run` makes of the joined blocks, in pieces along the last axis.

    An output must depend on no input that is over `margin` away, and `scale` outputs stand for one input.
    """
    held, done = None, 0  # The first `done` inputs are kept only as the next piece's margin.
    for block in blocks:
        held = block if held is None else torch.cat([held, block], -1)
        while held.shape[-1] >= (end := done + piece) + margin:
            yield run(held[..., : end + margin])[..., done * scale : end * scale]
            held, done = held[..., max(end - margin, 0) :], min(end, margin)
    if held is not None:
        yield run(held)[..., done * scale :]
