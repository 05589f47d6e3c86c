"""Profiles of a few steps: `train.profile`'s trace, and counts of operator calls."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from gan_ddp import console
from gan_ddp.training.replay.update import GRAPH_LABEL
from gan_ddp.training.trainer import Trainer

_WARM_UP_STEPS, _TRACED_STEPS = 3, 5


class Profiler:
    def __init__(self, profile: torch.profiler.profile) -> None:
        self._profile = profile

    def on_step(self, loop: object) -> None:
        self._profile.step()


@contextmanager
def profiling(path: Path, steps_left: int) -> Iterator[Profiler]:
    def write(profile: torch.profiler.profile) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(path))
        console.say(f"Wrote a profile to {path}. Open it in chrome://tracing or Perfetto.")

    warmup = min(_WARM_UP_STEPS, max(steps_left - _TRACED_STEPS, 0))
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=_TRACED_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profile:
        yield Profiler(profile)


class Calls(NamedTuple):
    """Operators called from the host. Those that an operator calls in turn do not count."""

    inside: float  # A step, in replayed graphs. A CUDA graph makes none.
    outside: float  # A step.
    most_outside: int  # In one update. What follows a step's updates counts toward its last.


def count_calls(trainer: Trainer, steps: int) -> Calls:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in islice(trainer.steps(), steps):
            pass
    inside, outside, update = 0, Counter[int](), 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        update += event.name.startswith("phase ")
        callers, caller = [], event
        while caller := caller.cpu_parent:
            callers.append(caller.name)
        if _is_operator(event.name) and not any(map(_is_operator, callers)):
            inside += GRAPH_LABEL in callers
            outside[update] += GRAPH_LABEL not in callers
    return Calls(inside / steps, outside.total() / steps, max(outside.values()))


def _is_operator(name: str) -> bool:
    return name.startswith(("aten::", "c10d::", "gan_ddp::", "mkldnn::"))
