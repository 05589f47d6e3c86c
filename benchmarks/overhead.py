"""The share of a step that goes to data, logging, EMA and safety checks. `speed.py` runs this under torchrun.

It times those parts inside a real run. What happens rarely is done once, and spread over its default interval.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from harness import report

import gan_ddp
from gan_ddp.config.schema import Config
from gan_ddp.data.batches import _Shares
from gan_ddp.storage.runs.checkpoint_writer import CheckpointWriter
from gan_ddp.strategies import ddp
from gan_ddp.training.callbacks.checkpointing import Checkpointer
from gan_ddp.training.callbacks.previews import Previewer
from gan_ddp.training.callbacks.reporting import Meter, Recorder
from gan_ddp.training.callbacks.scoring import Scorer
from gan_ddp.training.ema import AveragedGenerator
from gan_ddp.training.feed import Feed
from gan_ddp.training.guards import SkipGuard
from gan_ddp.training.loop import Loop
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
        start = now()
        result = original(*args, **kwargs)
        seconds[label] += (now() - start) / every
        return result

    setattr(owner, name, timed)


def main() -> None:
    time_calls(Trainer, "train_step", "step")
    time_calls(Feed, "_fetch", "data")
    time_calls(_Shares, "__getitem__", "data", clock=time.thread_time)
    time_calls(AveragedGenerator, "update", "EMA")
    for owner, name in [
        (SkipGuard, "before_update"),
        (SkipGuard, "after_update"),
        (ddp, "gradient_norm"),
        (Loop, "_agree"),
    ]:
        time_calls(owner, name, "safety checks")
    for owner, name in [(Statistics, "add"), (Meter, "on_step"), (Recorder, "on_step")]:
        time_calls(owner, name, "logging")
    # The first of these two also calibrates the averaged generator, for both.
    time_calls(Scorer, "on_step", "evaluation and grids", DEFAULTS.log.sample_every)
    time_calls(Previewer, "on_step", "evaluation and grids", DEFAULTS.log.sample_every)
    time_calls(Checkpointer, "_save", "checkpoints", DEFAULTS.checkpoint.every)
    time_calls(CheckpointWriter, "_write", "checkpoints", DEFAULTS.checkpoint.every, time.thread_time)

    config = gan_ddp.load_config(sys.argv[1], [*sys.argv[2:], f"train.steps={STEPS}"])
    gan_ddp.train(config)
    step = seconds.pop("step")
    report(config, {"shares": {label: value / step for label, value in seconds.items()}})


if __name__ == "__main__":
    main()
