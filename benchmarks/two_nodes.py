"""Two torchrun agents in separate network namespaces train together, lose a node, and finish after it returns.

    sudo python benchmarks/two_nodes.py        # Linux, with iproute2

The second node has a run folder of its own, so it gets the checkpoint from rank 0.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from harness import TORCHRUN, TRAIN, compare_runs, read_metrics

NODES = [f"gan{os.getpid()}{name}" for name in "ab"]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]  # They exist only inside the two namespaces.
RECIPE = "model.args.width=8 data.resolution=16 train.batch_size=16 train.steps=300 train.device=cpu train.threads=1"
RECIPE += " train.timeout_seconds=15 checkpoint.every=20 log.every=10 eval.every=0"
# Without the second, a surviving agent never tells a node that returns where the ranks meet.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@contextmanager
def two_linked_namespaces() -> Iterator[None]:
    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    with ExitStack() as cleanup:
        for node in NODES:
            ip(f"netns add {node}")
            cleanup.callback(ip, f"netns delete {node}")
        ip(f"link add eth0 netns {NODES[0]} type veth peer name eth0 netns {NODES[1]}")
        for node, address in zip(NODES, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {node} {words}")
        yield


def start_agent(node: int, folder: Path) -> subprocess.Popen[bytes]:
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=two-nodes"]
    rendezvous += [f"--rdzv-conf=is_host={int(node == 0)},keep_alive_interval=2", f"--local-addr={ADDRESSES[node]}"]
    command = ["ip", "netns", "exec", NODES[node], *TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    command += [*rendezvous, TRAIN, *RECIPE.split(), f"run.dir={folder / f'node{node}'}"]
    with (folder.parent / f"{folder.name}-node{node}.log").open("a") as log:
        return subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log)


def kill_node(agent: subprocess.Popen[bytes]) -> None:
    if agent.poll() is None:
        for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
            process.kill()
        agent.wait()


def run(folder: Path, lose_a_node: bool) -> None:
    agents = [start_agent(node, folder) for node in (0, 1)]
    try:
        while lose_a_node and len(read_metrics(folder / "node0")) < 7 and agents[0].poll() is None:
            time.sleep(0.02)
        if lose_a_node:
            kill_node(agents[1])
            print(f"Killed the second node after step {read_metrics(folder / 'node0')[-1]['step']}.", flush=True)
            time.sleep(10)
            agents[1] = start_agent(1, folder)
        if any(agent.wait(300) for agent in agents):
            logs = "\n".join(log.read_text() for log in sorted(folder.parent.glob(f"{folder.name}-*.log")))
            raise SystemExit(f"{logs}\nFAILED: an agent ended with an error.")
    finally:
        for agent in agents:
            kill_node(agent)
        for line in (folder.parent / f"{folder.name}-node0.log").read_text().splitlines():
            if line.startswith(("error", "Resuming", "Finished")):
                print(f"  {folder.name}: {line}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, two_linked_namespaces():
        rough, calm = Path(name) / "rough", Path(name) / "calm"
        run(rough, lose_a_node=True)
        run(calm, lose_a_node=False)
        print(f"The node came back, and {compare_runs(calm / 'node0', rough / 'node0')}.")


if __name__ == "__main__":
    main()
