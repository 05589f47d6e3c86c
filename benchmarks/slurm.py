"""examples/train.sbatch on a one-node SLURM cluster of this script's own, through time limits and faults.

    sudo python benchmarks/slurm.py        # apt install slurmctld slurmd slurm-client munge

Two devices stand in for GPUs, so the job has two ranks, on the CPU. The daemons listen on the loopback.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from harness import ROOT, TORCHRUN, TRAIN, compare_runs, read_metrics
from torch import Tensor, nn

NODE = socket.gethostname().partition(".")[0]
RECIPE = "model.args.width=8 data.resolution=16 train.batch_size=16 train.steps=400 train.device=cpu train.threads=1"
RECIPE += " checkpoint.every=20 log.every=2 eval.every=0"
SETTINGS = """
ClusterName=check
SlurmctldHost={node}(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={node} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=all Nodes={node} Default=YES
"""


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def state(job: str) -> str:
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 400
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("FAILED: the job is stuck.")
        time.sleep(0.5)


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    (folder / "slurm.conf").write_text(SETTINGS.format(node=NODE, folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run("mungekey", f"--keyfile={folder}/munge.key")
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munge += ["--foreground", "--force", f"--socket={folder}/munge.socket"]
    with ExitStack() as cleanup:
        for command in (["munged", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = cleanup.enter_context((folder / f"{command[0]}.log").open("w"))
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle")
        cleanup.callback(wait_until, lambda: not run("squeue", "--noheader"))
        cleanup.callback(run, "scancel", "--partition=all")
        yield


class Pause(nn.Module):
    """A regulariser that adds nothing. While a file exists it makes steps slow, as SLURM takes its time."""

    def __init__(self, marker: str) -> None:
        super().__init__()
        self._marker = Path(marker)

    def forward(self, scene: Any) -> Tensor:
        time.sleep(0.5 * self._marker.exists())
        return scene.logits("real").sum() * 0


def disturb(job: str, log: Path, run_dir: Path) -> None:
    def update(*settings: str) -> None:
        run("scontrol", "update", *settings)

    def near_the_limit() -> None:
        update(f"JobId={job}", "TimeLimit=3")
        wait_until(lambda: state(job) != "RUNNING")
        update(f"JobId={job}", "TimeLimit=60")

    def kill_a_rank() -> None:
        pids = [int(line.split()[0]) for line in run("scontrol", "listpids", f"{job}.0").splitlines()[1:]]
        next(each for each in map(psutil.Process, pids) if each.environ().get("RANK") == "1").kill()

    def lose_the_node() -> None:
        update(f"NodeName={NODE}", "State=DOWN", "Reason=check")
        wait_until(lambda: state(job) == "PENDING")
        update(f"NodeName={NODE}", "State=RESUME")

    def resumptions() -> list[str]:
        return re.findall(r"Resuming .* from step (\d+)", log.read_text())

    def train_on(step: int) -> None:
        wait_until(lambda: any(line["step"] > step + 10 for line in read_metrics(run_dir)))

    train_on(10)
    faults = {"Time limit": near_the_limit, "Requeued": partial(run, "scontrol", "requeue", job)}
    faults |= {"Rank killed": kill_a_rank, "Node down": lose_the_node, "Time limit again": near_the_limit}
    for done, (name, fault) in enumerate(faults.items()):
        seen = len(log.read_text())
        fault()
        wait_until(lambda done=done: len(resumptions()) > done)
        saved = f"Stopped and saved at step {resumptions()[-1]}." in log.read_text()[seen:]
        print(f"{name}: resumed from step {resumptions()[-1]}{', saved on the signal' * saved}.", flush=True)
        if not saved and fault not in (kill_a_rank, lose_the_node):
            raise SystemExit("FAILED: steps were lost.")
        train_on(int(resumptions()[-1]))


def main() -> None:
    with tempfile.TemporaryDirectory() as name, cluster(folder := Path(name)):
        log, slow, rough, calm = (folder / each for each in ("job.log", "slow", "rough", "calm"))
        slow.touch()
        os.environ["PYTHONPATH"] = f"{ROOT}:{ROOT / 'benchmarks'}"
        recipe = [*RECIPE.split(), f"loss.regularizers.pause={{name: 'slurm:Pause', marker: {slow}}}"]
        size = ["--nodes=1", "--gpus-per-node=2", "--cpus-per-task=2", f"--output={log}"]
        job = run("sbatch", "--parsable", *size, ROOT / "examples/train.sbatch", *recipe, f"run.dir={rough}")
        try:
            disturb(job, log, rough)
            slow.unlink()
            wait_until(lambda: state(job) == "COMPLETED")
        except BaseException:
            print(log.read_text())
            raise
        run(*TORCHRUN, "--standalone", "--nproc-per-node=2", TRAIN, *recipe, f"run.dir={calm}")
        print(f"Under {run('sinfo', '--version')}, the job completed, and {compare_runs(calm, rough)}.")


if __name__ == "__main__":
    main()
