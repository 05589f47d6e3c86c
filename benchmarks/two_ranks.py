"""Where do two CPU ranks lose time against one? The same two processes take turns in three modes, a few steps each.

python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/two_ranks.py
"""

import itertools
import time
from contextlib import nullcontext
from unittest.mock import patch

from harness import spread

import gan_ddp
from gan_ddp.distributed.shared_memory import SharedAverager
from gan_ddp.distributed.world import join_world
from gan_ddp.strategies.registry import build_strategy
from gan_ddp.training.build import assemble, prepare
from gan_ddp.training.machine import tuned
from gan_ddp.training.signals import StopRequest

ROUNDS, STEPS = 16, 3


def main() -> None:
    config = gan_ddp.load_config("dcgan", ["data.channels=3", "train={batch_size: 64, threads: 1, device: cpu}"])
    with join_world("cpu") as world, tuned(config.train, world):
        strategy = build_strategy(config.strategy, world)
        trainer, steps = assemble(prepare(config, strategy, world), strategy, StopRequest()), itertools.count(1)

        def seconds(working: bool, averaging: bool) -> float:
            """Of the slower rank."""
            world.barrier()
            start = time.perf_counter()
            with nullcontext() if averaging else patch.object(SharedAverager, "average_", lambda _, vector: vector):
                for step in itertools.islice(steps, STEPS * working):
                    trainer.train_step(step)
            return max(world.gather(time.perf_counter() - start))

        seconds(True, True)
        rounds = [
            (seconds(world.rank == turn % 2, False), seconds(True, False), seconds(True, True))
            for turn in range(ROUNDS)
        ]
        trainer.feed.close()
        if world.is_leader:
            print("Two ranks that never communicate, against one:", spread([2 * one / two for one, two, _ in rounds]))
            print("Two ranks that average, against one:", spread([2 * one / two for one, _, two in rounds]))


if __name__ == "__main__":
    main()
