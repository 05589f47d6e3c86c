"""Eager and replayed updates in turns within one launch: operator calls from Python, and speed.

python benchmarks/replaying.py RECIPE [key=value ...]    # train.compile=true compiles the replayed ones
"""

import statistics
import sys
import time

from harness import report, step_seconds

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.training.build import bare_trainer
from gan_ddp.training.callbacks.profiling import count_calls
from gan_ddp.training.replay import Replayer

ROUNDS = 7


def main() -> None:
    config = gan_ddp.load_config(sys.argv[1], [*sys.argv[2:], "train.replay=true"])
    with join_world(config.train.device) as world, bare_trainer(config, world) as trainer:
        steps, start = max(phase.every for phase in trainer.phases), time.perf_counter()
        Replayer(trainer, config.train, all_ours=True).start()
        line, modes = {"start_seconds": time.perf_counter() - start}, {"eager": {}, "replayed": trainer.replayed}
        for name, trainer.replayed in modes.items():
            step_seconds(trainer, steps)
            line[name] = count_calls(trainer, steps)._asdict()
        seconds = {name: [] for name in modes}
        for turn in range(ROUNDS):
            for name, trainer.replayed in list(modes.items())[:: -1 if turn % 2 else 1]:
                seconds[name].append(step_seconds(trainer, max(steps, 2)))
        line["ratios"] = [eager / replayed for eager, replayed in zip(*seconds.values(), strict=True)]
        line["images_per_second"] = config.train.batch_size / statistics.median(seconds["replayed"])
        report(config, line)


if __name__ == "__main__":
    main()
