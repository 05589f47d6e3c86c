"""Peak memory and CPU time of one evaluation with as many real samples as generated ones. Needs Linux.

    python benchmarks/evaluation_memory.py [--samples N] [--width F]

The samples are random vectors that serve as their own features, so that no network's cost is counted.
"""

import argparse
import resource
import time

import torch
from torch import Tensor, nn

from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import TrainingSet
from gan_ddp.data.fields import Array, Label
from gan_ddp.distributed.group import Group
from gan_ddp.evaluation.evaluator import Evaluator


class Noise(TrainingSet):
    def __init__(self, count: int, width: int) -> None:
        self._items = torch.randn(count, width)
        self.fields, self.fingerprint = {"target": Array((width,)), "label": Label()}, "noise"

    def __len__(self) -> int:
        return len(self._items)

    def samples(self, indices, seeds=None) -> dict[str, Tensor]:
        return {"target": self._items[indices], "label": torch.zeros(len(indices), dtype=torch.int64)}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=32, help="features a sample, up to 1024")
    args = parser.parse_args()

    torch.manual_seed(0)
    generator = nn.Identity()
    generator.latent_dim = args.width
    evaluator = Evaluator(EvalConfig(samples=args.samples), Noise(args.samples, args.width), None, Group())
    before, started = peak_megabytes(), time.process_time()
    print(evaluator.evaluate(generator))
    print(f"{time.process_time() - started:.0f} s of CPU; peak memory rose by {peak_megabytes() - before:.0f} MB")
    print(f"One whole float32 distance matrix would take {4 * args.samples**2 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
