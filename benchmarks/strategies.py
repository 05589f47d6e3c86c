"""Compare the strategies on a small DCGAN, each with two workers; or lose and gain a Redis worker in mid-run.

python benchmarks/strategies.py table | churn        # Linux; `table` needs an otherwise silent loopback
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partialmethod
from pathlib import Path
from typing import Any

import psutil
from harness import TORCHRUN, TRAIN, Measured, read_metrics
from judge import judge
from torch.distributed import rpc

import gan_ddp
from gan_ddp.strategies.servers.redis.private import PrivateRedis
from gan_ddp.training.trainer import Trainer

COMMON = ["model.name=dcgan", "train.threads=1", "train.device=cpu", "eval.every=0", "log.every=50"]
COMMON += ["train.reuse_fakes=true", "train.sync_batchnorm=false"]
# All over TCP, as between nodes.
RANKS_AND_OPTIONS = {
    "ddp": (2, []),
    "zero": (2, []),
    "ps": (3, []),
    "rpc": (3, []),
    "redis": (3, []),
}


def be_rank(overrides: list[str]) -> None:
    """Train, noting the loopback's traffic over some steps and the size of this rank's optimizer state."""
    options = rpc.TensorPipeRpcBackendOptions
    options.__init__ = partialmethod(options.__init__, _transports=["uv"], _channels=["basic"])
    config, train_step, sent, held = gan_ddp.load_config(None, overrides), Trainer.train_step, {}, [0]

    def watched(trainer: Trainer, step: int) -> None:
        train_step(trainer, step)
        if step in (10, 110):
            sent[step] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            states = [state for each in trainer.strategy.optimizers.values() for state in each.local.state.values()]
            held.append(sum(value.nbytes for state in states for value in state.values()))

    Trainer.train_step = watched
    gan_ddp.train(config)
    report = {"optimizer_bytes": max(held), "bytes_a_step": (sent[110] - sent[10]) / 100 if len(sent) == 2 else 0}
    print(json.dumps(report), flush=True)


def table(out: Path, steps: int) -> None:
    print(
        "| Strategy | Images a second | MB a step | Optimizer MB, most and least on a rank | Distance | Rarest class |"
    )
    print("|---|---|---|---|---|---|")
    for name, (ranks, options) in RANKS_AND_OPTIONS.items():
        overrides = [*COMMON, f"train.steps={steps}", f"strategy.name={name}", *options, f"run.dir={out / name}"]
        command = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", __file__, "rank", *overrides]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        reports = [json.loads(line) for line in output.replace("}", "}\n").splitlines() if line]
        held, verdict = [report["optimizer_bytes"] / 1e6 for report in reports], judge(str(out / name))
        print(
            f"| `{name}` | {Measured(read_metrics(out / name), 0).median():,.0f} "
            f"| {max(report['bytes_a_step'] for report in reports) / 1e6:.1f} | {max(held):.1f}, {min(held):.1f} "
            f"| {verdict['feature_distance']:.0f} | {verdict['rarest_class_share']:.1%} |",
            flush=True,
        )


def churn(out: Path, steps: int) -> None:
    redis, run_dir = PrivateRedis(), out / "churn"
    command = [sys.executable, TRAIN, *COMMON, f"train.steps={steps}", f"run.dir={run_dir}"]
    command += ["strategy.name=redis", f"strategy.url={redis.url}"]
    server = subprocess.Popen(command)
    doomed, survivor = (subprocess.Popen([*command, "strategy.role=worker"]) for _ in range(2))
    while server.poll() is None and not any(line["step"] >= steps / 3 for line in read_metrics(run_dir)):
        time.sleep(0.2)
    doomed.kill()
    newcomer = subprocess.Popen([*command, "strategy.role=worker"])
    if any(process.wait() for process in (server, survivor, newcomer)):
        raise SystemExit("FAILED: a process ended with an error.")
    redis.stop()
    heard: dict[str, Any] = {}
    for line in read_metrics(run_dir):
        for worker in {key.split("/")[1] for key in line if key.startswith("worker/")}:
            heard[worker] = (heard.get(worker, [line["step"]])[0], line["step"])
    print("Workers were first and last logged at steps", list(heard.values()))
    print("Dropped gradients:", read_metrics(run_dir)[-1]["dropped_gradients"], json.dumps(judge(str(run_dir))))


def main() -> None:
    if sys.argv[1:2] == ["rank"]:
        return be_rank(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table", "churn"])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--out", type=Path, default=Path("runs/strategies"))
    args = parser.parse_args()
    (table if args.part == "table" else churn)(args.out, args.steps)


if __name__ == "__main__":
    main()
