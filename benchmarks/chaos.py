"""Kill a 2-rank run again and again at random moments, and compare its end with an undisturbed run's.

python benchmarks/chaos.py [generate|translate] [--kills 200] [--torchrun-every 40] [--seed 0]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from signal import SIG_DFL, SIGHUP, SIGKILL, SIGTERM, signal

import numpy as np
import psutil
from harness import ROOT, compare_runs, read_metrics
from PIL import Image

from gan_ddp.cli.main import main as gan_ddp_main
from gan_ddp.storage.runs.checkpoint_file import list_checkpoints, read_checkpoint

sys.path.append(str(ROOT / "tests"))
# A job's ranks are forked from a process that has imported torch, which saves most of a launch.
from launching import Job, torchrun

# Tiny, but with batch norm and noise, and saving and evaluating so often that many kills fall inside those.
TASKS = {
    "generate": [
        "model={name: 'toys:build', args: {norm: true, noise: 0.1}}",
        "augment={name: ada, groups: [blit], probability: 0.2, ramp_images: 2000}",
        "loss.regularizers={r1: {every: 4}, lecam: {}}",
    ],
    "translate": ["task={name: translate, backbone: null}", "model.name=toys:build_translator"],
}
COMMON = [
    "data={resolution: 8, channels: 1, flip: true}",
    "train={batch_size: 4, device: cpu, threads: 1, precision: fp32, replay: true}",
    "schedule={name: plateau, patience: 2, factor: 0.8}",
    "checkpoint.every=4",
    "log={every: 3, sample_every: 20}",
    "eval={every: 6, samples: 16, batch_size: 4}",
]
STEPS_A_KILL = 5


def write_data(folder: Path, task: str) -> list[str]:
    """Noise, and its negative as the input."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (60, 10, 10), np.uint8)):
        for side, image in [("source", pixels), ("inputs", 255 - pixels)]:
            (folder / side).mkdir(exist_ok=True)
            Image.fromarray(image).save(folder / side / f"{number}.png")
    pairs = [f"data.inputs={folder / 'inputs'}", "data.jitter=1.25"] if task == "translate" else []
    return [f"data.source={folder / 'source'}", f"data.cache_dir={folder / 'cache'}", *pairs]


class Launch:
    def __init__(self, arguments: list[str], by_torchrun: bool) -> None:
        self._agent = torchrun(*arguments) if by_torchrun else None
        self._job = None if by_torchrun else Job(gan_ddp_main, ["train", *arguments], ranks=2)

    def processes(self) -> dict[str, int]:
        if self._job:
            return {f"rank {rank}": process.pid for rank, process in enumerate(self._job.processes)}
        ranks = {f"rank {rank.environ()['RANK']}": rank.pid for rank in psutil.Process(self._agent.pid).children()}
        return ranks | {"torchrun": self._agent.pid}

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if not (self._job.processes[0].is_alive() if self._job else self._agent.poll() is None):
                raise SystemExit(f"FAILED: a launch ended before it was killed:\n{self.finish()}")
            time.sleep(0.003)

    def finish(self) -> str:
        """Wait for all its processes, and return what they printed."""
        if self._job:
            for process in self._job.processes:
                process.join()
            return self._job.output
        return self._agent.communicate()[0]


def newest_step(run_dir: Path) -> int:
    return max((int(path.stem[5:]) for path in list_checkpoints(run_dir)), default=0)


def kill_once(launch: Launch, run_dir: Path, at_step: int, chance: random.Random) -> list[str]:
    """Returns what there is to tell about the kill."""
    launched_at, config, saving = time.time(), run_dir / "config.yaml", "checkpoints/.*.partial"
    launch.wait_until(lambda: config.exists() and config.stat().st_mtime > launched_at)
    processes, number = launch.processes(), chance.choice([SIGKILL, SIGTERM, SIGHUP])
    victim = chance.choice([*sorted(processes), "all"])
    launch.wait_until(lambda: newest_step(run_dir) >= at_step)
    speeds = [line["images_per_second"] for line in read_metrics(run_dir)[-10:] if "images_per_second" in line]
    time.sleep(chance.uniform(0, 3) * 4 / max(speeds, default=100))  # Up to three steps.
    if chance.random() < 0.25:
        launch.wait_until(lambda: any(run_dir.glob(saving)))
    for pid in processes.values() if victim == "all" else [processes[victim]]:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    output = launch.finish()

    step, logged = newest_step(run_dir), max((line["step"] for line in read_metrics(run_dir)), default=0)
    if number != SIGKILL and logged > step:
        raise SystemExit(f"FAILED: after {number.name} to {victim}, step {logged} is lost:\n{output}")
    facts = {
        "under torchrun": "torchrun" in processes,
        "left half a checkpoint": any(run_dir.glob(saving)),
        "left an evaluation to be made": step and "unscored" in read_checkpoint(list_checkpoints(run_dir)[-1]),
    }
    return [number.name, f"to {victim}", *(fact for fact, holds in facts.items() if holds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=TASKS, default="translate")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--torchrun-every", type=int, default=40, help="the other launches are forked")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    signal(SIGHUP, SIG_DFL)  # Under nohup, the ranks would rightly ignore it.
    chance, tally = random.Random(args.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        calm, rough = Path(folder) / "calm", Path(folder) / "rough"
        steps = f"train.steps={STEPS_A_KILL * args.kills + 49}"
        recipe = [*TASKS[args.task], *COMMON, *write_data(Path(folder), args.task), steps]
        undisturbed = Launch([*recipe, f"run.dir={calm}"], by_torchrun=False)
        for kill in range(1, args.kills + 1):
            launch = Launch([*recipe, f"run.dir={rough}"], by_torchrun=kill % args.torchrun_every == 0)
            tally.update(facts := kill_once(launch, rough, STEPS_A_KILL * (kill - 1), chance))
            print(f"kill {kill}: {', '.join(facts)}; saved to step {newest_step(rough)}", flush=True)
        for output in (Launch([*recipe, f"run.dir={rough}"], by_torchrun=False).finish(), undisturbed.finish()):
            if "Finished at" not in output or "Updates are replayed" not in output:
                raise SystemExit(f"FAILED: an undisturbed launch did not finish:\n{output}")
        print(f"After {args.kills} kills ({dict(sorted(tally.items()))}), {compare_runs(calm, rough)}.")


if __name__ == "__main__":
    main()
