"""`train.profile`: a trace of a few steps, with the phases named."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gan_ddp import console

_WARM_UP_STEPS, _TRACED_STEPS = 3, 5


class Profiler:
    def __init__(self, profile: torch.profiler.profile) -> None:
        self._profile = profile

    def on_step(self, run: object) -> None:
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
