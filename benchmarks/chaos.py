"""Kill a 2-rank run again and again at random moments, and compare its end with an undisturbed run's.

python benchmarks/chaos.py [--kills 30] [--seed 0]
"""

import argparse
import random
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import TORCHRUN, TRAIN, compare_runs, read_metrics

from gan_ddp.runs.checkpoint_file import list_checkpoints

# Small, but with every kind of state, and saving so often that many kills fall inside a save.
RECIPE = [
    "model.args.width=8",
    "data={resolution: 16, flip: true, conditional: true}",
    "augment={name: ada, groups: [blit, color], probability: 0.2, ramp_images: 2000}",
    "loss.regularizers={r1: {every: 4}, lecam: {}}",
    "schedule={name: plateau, metric: loss/g, patience: 10, factor: 0.8}",
    "train={batch_size: 16, micro_batch_size: 4, device: cpu, timeout_seconds: 60}",
    "checkpoint.every=2",
    "log={every: 3, sample_every: 20}",
    "eval={every: 50, samples: 64}",
]
STEPS_A_KILL = 10


def launch(run_dir: Path, steps: int) -> subprocess.Popen[bytes]:
    command = [
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node=2",
        TRAIN,
        *RECIPE,
        f"train.steps={steps}",
        f"run.dir={run_dir}",
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def newest_step(run_dir: Path) -> int:
    return max((int(path.stem[5:]) for path in list_checkpoints(run_dir)), default=0)


def kill_once(run_dir: Path, steps: int, chance: random.Random) -> str:
    victim, target = (
        chance.choice(["rank 0", "rank 1", "the launcher", "all"]),
        newest_step(run_dir) + chance.randrange(8),
    )
    delay, aim_at_save = chance.uniform(0, 0.1), chance.random() < 0.3
    launched_at, launcher = time.time(), launch(run_dir, steps)
    config = run_dir / "config.yaml"
    while not (config.exists() and config.stat().st_mtime > launched_at and newest_step(run_dir) >= target):
        if launcher.poll() is not None:
            raise SystemExit("FAILED: a launch ended before it was killed.")
        time.sleep(0.01)
    ranks = {f"rank {rank.environ()['RANK']}": rank for rank in psutil.Process(launcher.pid).children()}
    time.sleep(delay)
    while aim_at_save and not any((run_dir / "checkpoints").glob(".*.partial")) and launcher.poll() is None:
        time.sleep(0.001)
    everyone = ranks | {"the launcher": psutil.Process(launcher.pid)}
    for process in everyone.values() if victim == "all" else [everyone[victim]]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.wait()
    return victim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, steps, victims, half_written = random.Random(args.seed), STEPS_A_KILL * args.kills + 50, Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        calm, rough = Path(folder) / "calm", Path(folder) / "rough"
        for kill in range(1, args.kills + 1):
            victims[victim := kill_once(rough, steps, chance)] += 1
            half_written += any((rough / "checkpoints").glob(".*.partial"))
            print(
                f"kill {kill}: {victim}, saved to step {newest_step(rough)}, {len(read_metrics(rough))} log lines",
                flush=True,
            )
        if launch(rough, steps).wait() or launch(calm, steps).wait():
            raise SystemExit("FAILED: an undisturbed launch did not finish.")
        print(f"After SIGKILLs to {dict(victims)}, {half_written} of them in mid-save, {compare_runs(calm, rough)}.")


if __name__ == "__main__":
    main()
