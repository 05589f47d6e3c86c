"""The share of a step that goes to data, logging, EMA and safety checks. `speed.py` runs this under torchrun.

It times those parts inside a real run. What happens rarely is done once, and spread over its default interval.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

import gan_ddp
from gan_ddp.config.schema import Config
from gan_ddp.data.batches import _Shares
from gan_ddp.distributed.group import Group
from gan_ddp.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.strategies import ddp
from gan_ddp.training.checkpointing import Checkpointer
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.monitor import Monitor
from gan_ddp.training.statistics import Statistics
from gan_ddp.training.trainer import Trainer

DEFAULTS = Config()
STEPS = DEFAULTS.log.every
seconds: dict[str, float] = defaultdict(float)


def time_calls(
    owner: Any, name: str, label: str, every: int = STEPS, clock: Callable[[], float] = time.perf_counter
) -> None:
    original = getattr(owner, name)

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return clock()

    def timed(*args: Any, **kwargs: Any) -> Any:
        caller, start = sys._getframe(1).f_code.co_name, now()
        result = original(*args, **kwargs)
        if owner is not Group or caller == "run":  # Of a group's votes, only the loop's on stopping.
            seconds[label] += (now() - start) / every
        return result

    setattr(owner, name, timed)


def main() -> None:
    time_calls(Trainer, "train_step", "step")
    time_calls(Feed, "next", "data")
    time_calls(_Shares, "__getitem__", "data", clock=time.thread_time)
    time_calls(AveragedGenerator, "update", "EMA")
    for owner, name in [
        (SkipGuard, "before_update"),
        (SkipGuard, "after_update"),
        (ddp, "gradient_norm"),
        (Group, "any"),
    ]:
        time_calls(owner, name, "safety checks")
    for owner, name in [(Statistics, "add"), (Monitor, "_training_metrics"), (Monitor, "_record")]:
        time_calls(owner, name, "logging")
    # The first of these two also calibrates the averaged generator, for both.
    time_calls(Monitor, "_evaluate", "evaluation and grids", DEFAULTS.log.sample_every)
    time_calls(Monitor, "_inspect_samples", "evaluation and grids", DEFAULTS.log.sample_every)
    time_calls(Checkpointer, "_save", "checkpoints", DEFAULTS.checkpoint.every)
    time_calls(CheckpointWriter, "_write", "checkpoints", DEFAULTS.checkpoint.every, time.thread_time)

    run = gan_ddp.train(gan_ddp.load_config(sys.argv[1], [*sys.argv[2:], f"train.steps={STEPS}"]))
    step = seconds.pop("step")
    if os.environ["RANK"] == "0":
        with (run / "metrics.jsonl").open("a") as file:
            print(json.dumps({"shares": {label: value / step for label, value in seconds.items()}}), file=file)


if __name__ == "__main__":
    main()
