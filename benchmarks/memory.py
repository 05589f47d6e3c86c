"""What `strategy.name=fsdp` and `train.recompute` save. Needs Linux.

    python benchmarks/memory.py peak STRATEGY [--ranks 4] [--r1] [--limit GB] [--resume] [KEY=VALUE ...]
    python benchmarks/memory.py recompute [KEY=VALUE ...]

`peak` runs a whole launch on the CPU, from start-up through two steps to scores, a sample grid and the checkpoint. It
prints each rank's peak resident memory, above what it had once the package was imported. `--limit` is `ulimit -d` for
each rank. The nets are residual stacks of linear layers: many weights, and little arithmetic.

`recompute` prints the most that torch's allocator holds during a step of StyleGAN2, above what it held before the step.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import TORCHRUN
from torch import Tensor, nn

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.training.build import bare_trainer
from gan_ddp.training.launch import train

LARGE = ["model.name=memory:build", "data.resolution=16", "data.conditional=false", "train.device=cpu", "train.steps=2"]
LARGE += ["train.batch_size=8", "train.precision=fp32", "train.threads=1", "eval.samples=64", "log.every=1"]
STYLEGAN = ["data.resolution=128", "data.channels=3", "model.args.width=128", "train.batch_size=16", "train.device=cpu"]
STYLEGAN += ["train.precision=fp32"]


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) / 4


class Stack(nn.Sequential):
    latent_dim = 64


def build(resolution: int, channels: int, num_classes: int, width: int = 2048, blocks: int = 18) -> tuple[Stack, Stack]:
    shape = torch.Size([channels, resolution, resolution])

    def stack(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, width), *(Block(width) for _ in range(blocks)), nn.Linear(width, outputs)]

    generator = Stack(*stack(Stack.latent_dim, shape.numel()), nn.Unflatten(1, shape), nn.Tanh())
    return generator, Stack(nn.Flatten(), *stack(shape.numel(), 1))


def peak_resident() -> int:
    """getrusage would start from the launcher's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def be_rank(limit: float, overrides: list[str]) -> None:
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (int(limit * 1e9),) * 2)
    empty = peak_resident()
    train(gan_ddp.load_config(None, overrides))
    print(f"rank {os.environ['RANK']}: {(peak_resident() - empty) / 1e9:.2f} GB above {empty / 1e9:.2f}\n", end="")


def peak(args: argparse.Namespace, overrides: list[str]) -> None:
    overrides = [*LARGE, f"strategy.name={args.strategy}", *["loss.regularizers.r1.gamma=1"] * args.r1, *overrides]
    script = [*TORCHRUN, "--standalone", f"--nproc-per-node={args.ranks}", __file__, "rank", str(args.limit)]
    with tempfile.TemporaryDirectory() as folder:
        for further in [[], ["train.steps=3"]][: 1 + args.resume]:
            started = time.monotonic()
            job = subprocess.run([*script, *overrides, *further, f"run.dir={folder}"], capture_output=True, text=True)
            notes = [line for line in job.stderr.splitlines() if line.startswith(("Model", "Resuming", "Finished"))]
            errors = [line for line in job.stderr.splitlines() if "Out of memory" in line]
            print(*notes, *sorted(job.stdout.splitlines()), *errors[:1], sep="\n")
            print(f"Exit status {job.returncode} after {time.monotonic() - started:.0f} s", flush=True)
            if job.returncode:
                sys.exit(1 if errors else job.stderr)


def step_memory(overrides: list[str], steps: dict[str, int]) -> dict[str, tuple[float, float]]:
    """Megabytes and seconds for each step."""
    config, results = gan_ddp.load_config("stylegan2_ada", overrides), {}
    with join_world("cpu") as world, bare_trainer(config, world) as trainer, tempfile.TemporaryDirectory() as folder:
        next(trainer.steps())  # The optimizers' state appears.
        for name, step in steps.items():
            with torch.profiler.profile(profile_memory=True) as profile:
                started = time.process_time()
                trainer.train_step(step)
                seconds = time.process_time() - started
            profile.export_chrome_trace(trace := f"{folder}/trace.json")
            events = [each for each in json.loads(Path(trace).read_text())["traceEvents"] if each["name"] == "[memory]"]
            changes = torch.tensor([each["args"]["Bytes"] for each in sorted(events, key=lambda each: each["ts"])])
            results[name] = changes.cumsum(0).max().item() / 1e6, seconds
    return results


def recompute(overrides: list[str]) -> None:
    steps = {"An ordinary step": 2, "With R1 and path length": 16}
    plain, saving = (step_memory([*STYLEGAN, *overrides, f"train.recompute={on}"], steps) for on in (False, True))
    for name in steps:
        (before, seconds_before), (after, seconds_after) = plain[name], saving[name]
        print(f"{name}: {before:.0f} MB -> {after:.0f} MB ({after / before:.0%}), ", end="")
        print(f"{seconds_before:.1f} -> {seconds_after:.1f} CPU seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("recompute")
    commands.add_parser("rank").add_argument("limit", type=float)
    launch = commands.add_parser("peak")
    launch.add_argument("strategy")
    launch.add_argument("--ranks", type=int, default=4)
    launch.add_argument("--r1", action="store_true", help="at every step")
    launch.add_argument("--limit", type=float, default=0)
    launch.add_argument("--resume", action="store_true", help="then launch again, for a third step")
    args, overrides = parser.parse_known_args()
    if args.command == "rank":
        be_rank(args.limit, overrides)
    elif args.command == "peak":
        peak(args, overrides)
    else:
        recompute(overrides)


if __name__ == "__main__":
    main()
