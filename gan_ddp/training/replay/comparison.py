"""Telling a fault from rounding, tensor by tensor.

In bf16, the last bit of one sum can flip enough ReLUs to move a gradient by a tenth. Two eager runs may well round
alike, and so show none of that. Runs on weights that are nudged by about one rounding do show it, and their mean
is rid of most of it, while a fault stays.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NUDGED_RUNS = 16
_SPREADS = 2  # By chance, two means of 16 runs differ by 0.35 of one run's spread.
_BUCKETS = 4093  # A prime, so that no bucket follows an axis.


class Rounding(NamedTuple):
    nudge: float  # Of a weight.
    tolerance: float  # Of a tensor's size, for the rounding that falls the same way in every run.
    underflow: float = 0.0  # Of all the gradients' size. Small ones come out as 0, unless a compiler has them in fp32.


ROUNDINGS = {
    "fp64": Rounding(1e-12, 1e-6),
    "fp32": Rounding(1e-5, 3e-3),
    "tf32": Rounding(2**-10, 2e-2),
    "fp16": Rounding(2**-10, 5e-2, underflow=1e-2),
    "bf16": Rounding(2**-8, 5e-2),
}


class Entry(NamedTuple):
    name: str
    among: str  # Such as "the gradients of phase g".


Outcome = dict[Entry, Tensor]


def folded(tensor: Tensor) -> Tensor:
    """A short vector on the CPU, to which each element adds. Many runs of a large net can be kept that way."""
    vector = tensor.detach().flatten().double().nan_to_num(1e6, 1e6, -1e6)
    if len(vector) > _BUCKETS:
        vector = F.pad(vector, (0, -len(vector) % _BUCKETS)).view(-1, _BUCKETS).sum(0)
    return vector.cpu()


@contextmanager
def nudged(weights: Sequence[Tensor], size: float, seed: int) -> Iterator[None]:
    """Weights that are all zero get small values first, or the gradients behind them would hide any fault."""
    before = [(weight.detach(), weight.detach().to("cpu", copy=True)) for weight in weights]
    values, nudges = (torch.Generator(weights[0].device).manual_seed(each) for each in (0, 1 + seed))
    try:
        for weight, saved in before:
            if not saved.any():
                weight.normal_(0, 0.1 / math.sqrt(weight.shape[1:].numel() or 1), generator=values)
            weight.mul_(torch.empty_like(weight).uniform_(1 - size, 1 + size, generator=nudges))
        yield
    finally:
        for weight, saved in before:
            weight.copy_(saved)


def find_difference(found: Sequence[Outcome], expected: Sequence[Outcome], rounding: Rounding) -> str | None:
    """The first tensor whose mean over the runs is further from the eager ones' than rounding explains."""
    runs = {entry: torch.stack([each[entry] for each in expected]) for entry in expected[0]}
    means = {entry: stacked.mean(0) for entry, stacked in runs.items()}
    wholes = _norms_by_kind(means.items())
    for entry, mean in means.items():
        size, spread = mean.norm().item(), (runs[entry] - mean).norm().item() / math.sqrt(max(len(expected) - 1, 1))
        allowed = rounding.tolerance * size + _SPREADS * spread + rounding.underflow * wholes[entry.among]
        if size <= spread:  # It is 0 but for rounding, as before a batch norm.
            allowed += rounding.nudge * wholes[entry.among]
        distance = torch.dist(torch.stack([each[entry] for each in found]).mean(0), mean).item()
        if not distance <= allowed:
            scale = max(size, spread) or distance
            return (
                f"{entry.among} differ from the eager update's: {entry.name} by {distance / scale:.2g} of its size, "
                f"where rounding explains {allowed / scale:.2g}"
            )
    return None


def overall_error(found: Outcome, expected: Outcome) -> float:
    """The largest relative difference of any kind of tensors, each kind taken as a whole."""
    distances = _norms_by_kind((entry, found[entry] - tensor) for entry, tensor in expected.items())
    return max(distances[kind] / max(size, 1e-12) for kind, size in _norms_by_kind(expected.items()).items())


def _norms_by_kind(tensors: Iterable[tuple[Entry, Tensor]]) -> Mapping[str, float]:
    norms: dict[str, float] = defaultdict(float)
    for entry, tensor in tensors:
        norms[entry.among] = math.hypot(norms[entry.among], tensor.norm().item())
    return norms
