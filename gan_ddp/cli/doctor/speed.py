"""How fast a trainer steps."""

import math
import time
from itertools import islice

from gan_ddp.cli.doctor.fast_paths import Mismatch
from gan_ddp.training.trainer import Trainer

_STEPS_BETWEEN_WAITS = 16  # On a GPU.


def warm_up(trainer: Trainer) -> None:
    """Skip to a step at which every lazy regulariser is due, and take it."""
    trainer.step += -(trainer.step + 1) % _interval(trainer)
    _train(trainer, 1)


def images_per_second(trainer: Trainer, seconds: float) -> float:
    """Over whole rounds of the lazy regularisers, for at least `seconds`."""
    group, steps = trainer.strategy.group, _interval(trainer)
    steps *= math.ceil(_STEPS_BETWEEN_WAITS / steps) if group.device.type == "cuda" else 1
    first, start = trainer.step, time.perf_counter()
    _train(trainer, steps)
    while group.any(time.perf_counter() - start < seconds) and not trainer.finished:
        _train(trainer, steps)
    return (trainer.step - first) * trainer.feed.shard.batch_size / (time.perf_counter() - start)


def _interval(trainer: Trainer) -> int:
    return math.lcm(*(phase.every for phase in trainer.phases))


def _train(trainer: Trainer, steps: int) -> None:
    for _ in islice(trainer.steps(), steps):
        pass
    if trainer.guard.check(trainer.step):  # It waits for the device.
        raise Mismatch("a gradient was not finite")
