"""What the CPU's own forms of layers gain in a whole step, switched on and off in turns on one thread.

python benchmarks/forms.py
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

from harness import spread, step_seconds

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.models.ops import convolution
from gan_ddp.training.build import bare_trainer

ROUNDS, STEPS = 9, 2


def compare(recipe: str, overrides: list[str], rivals: dict[str, Callable[[], AbstractContextManager]]) -> None:
    config = gan_ddp.load_config(recipe, ["data.channels=3", "train.threads=1", *overrides])
    with join_world("cpu") as world, bare_trainer(config, world) as trainer:
        for name, rival in rivals.items():
            ratios = []
            for _ in range(ROUNDS + 1):
                with rival():
                    theirs = step_seconds(trainer, STEPS)
                ratios.append(theirs / step_seconds(trainer, STEPS))
            print(f"| `{recipe}`, against {name} | {spread(ratios[1:])} |", flush=True)


def main() -> None:
    stock = {"stock weight gradients": partial(patch.object, convolution, "_lacks_weight_kernel", lambda _: False)}
    compare("stylegan2_ada", ["train.batch_size=2", "model.args.width=256", "loss.regularizers=null"], stock)


if __name__ == "__main__":
    main()
