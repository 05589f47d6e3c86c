"""Choosing the blur's form, by timing the rivals on the run's own largest feature maps."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from gan_ddp import console
from gan_ddp.config.schema import TrainConfig
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError, first_line
from gan_ddp.models.ops.blurring import FORMS, Call, Form, by_convolution, using
from gan_ddp.training.feed import Shard
from gan_ddp.training.setup import Setup

_CALLS_TIMED, _REPEATS = 3, 5
_LEAST_GAIN = 1.03


@contextmanager
def fastest_blur(setup: Setup, calls: Sequence[Call], recorded: str | None) -> Iterator[str | None]:
    blur = choose_blur(setup.config.train, calls, setup.shard, recorded, setup.strategy.group)
    with using(blur or "convolution"):
        yield blur


def choose_blur(
    config: TrainConfig, calls: Sequence[Call], shard: Shard, recorded: str | None, group: Group
) -> str | None:
    """The same form on all ranks, or None if there is no choice to record.

    The forms round differently, so a resumed run keeps its `recorded` one, and nothing is timed where runs repeat bit
    for bit.
    """
    if not calls:
        return None
    batch = max((rows.stop - rows.start for rows in shard.micro_rows), default=1)
    if wanted := recorded if config.blur == "auto" else config.blur:
        faults = group.gather(group.together(partial(find_fault, wanted, calls, group.device)))
        if not any(faults):
            return wanted
        if config.blur != "auto":
            raise UserError(f"train.blur={wanted} does not work here: {next(filter(None, faults))}. Set it to auto.")
    if config.deterministic or not worth_timing(group.device):
        return None
    with console.stage("Timing the forms of the blur"):
        timings = group.gather(group.together(partial(time_forms, calls, batch, group.device, config.compile)))
    seconds = {name: sum(each[name] for each in timings) for name in FORMS}
    fastest = min(seconds, key=seconds.__getitem__)
    chosen = fastest if seconds["convolution"] > _LEAST_GAIN * seconds[fastest] else "convolution"
    console.say(f"The blur runs as {chosen}, at {seconds['convolution'] / seconds[chosen]:.1f}x a convolution's speed.")
    return chosen


def worth_timing(device: torch.device) -> bool:
    return device.type == "cuda"


def time_forms(calls: Sequence[Call], batch: int, device: torch.device, compiled: bool = False) -> dict[str, float]:
    """Each form's seconds for the costliest calls; infinite for one that fails here or gives other numbers."""
    seconds = dict.fromkeys(FORMS, math.inf)
    for name, form in FORMS.items():
        if find_fault(name, calls, device) is None:
            form = torch.compile(form, dynamic=False) if compiled and name in ("slices", "pools") else form
            seconds[name] = sum(count * _seconds(form, call, batch, device) for call, count in _costliest(calls))
    return seconds


def find_fault(name: str, calls: Sequence[Call], device: torch.device) -> str | None:
    """Why a form cannot stand in for the convolution."""
    for call, _ in _costliest(calls):
        x = _example(call, 2, device)
        expected = by_convolution(x.double(), call.filter)
        try:
            error = torch.dist(FORMS[name](x, call.filter).double(), expected) / expected.norm()
        except Exception as failure:  # A missing package, compiler or driver: each has errors of its own.
            return first_line(failure)
        if not error <= max(8 * torch.finfo(call.dtype).eps, 2e-3):  # A convolution may run in TF32.
            return f"it is off by {error:.1e}"
    return None


def _costliest(calls: Sequence[Call]) -> list[tuple[Call, int]]:
    counts = Counter(call._replace(shape=torch.Size([1, *call.shape[1:]])) for call in calls)
    return sorted(counts.items(), key=lambda entry: -entry[0].shape.numel() * entry[1])[:_CALLS_TIMED]


def _example(call: Call, batch: int, device: torch.device) -> Tensor:
    x = torch.randn(batch, *call.shape[1:], device=device, generator=torch.Generator(device).manual_seed(0))
    return x.to(call.dtype, memory_format=torch.channels_last)


def _seconds(form: Form, call: Call, batch: int, device: torch.device) -> float:
    x = _example(call, batch, device)
    best = math.inf
    try:
        for _ in range(3):  # The first round warms up.
            start = time.perf_counter()
            for _ in range(_REPEATS):
                result = form(x, call.filter)
            result[0, 0, 0, 0].item()  # Waits for the device.
            best = min(best, time.perf_counter() - start)
    except Exception:  # Out of memory, or the compiler failed.
        return math.inf
    return best / _REPEATS
