"""Ranks that differ: in their GPUs, their network, how they were started, and what goes wrong for them."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launching import TOY, Job, assert_identical, latest, train

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.distributed import failures, gpus, group, world
from gan_ddp.distributed.network import _suits_nccl
from gan_ddp.distributed.world import join_world
from gan_ddp.training import build, setup

pytestmark = pytest.mark.slow

HOST = socket.gethostname()


def pretend_gpus(visible, current=0):
    """Stand-ins with these names, between which gloo carries the tensors."""
    torch.cuda.is_available, torch.cuda.device_count = lambda: bool(visible), lambda: len(visible)
    torch.cuda.current_device, torch.cuda.set_device = lambda: current, lambda index: None
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=visible[index], pci_bus_id=0)
    group.backend_for = world.backend_for = lambda device: "gloo"


def gpu_taken(visible, current=0, **options):
    pretend_gpus(visible, current)
    try:
        with join_world(**options) as ranks:
            return visible[ranks.device.index]
    except gan_ddp.UserError as error:
        return str(error)


def choose_gpus_in_every_way():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    assert gpu_taken("ABC") == "AB"[rank]
    assert gpu_taken("BA"[rank]) == "BA"[rank]  # As under --gpus-per-task=1.
    assert "has 1 GPU(s) for 2 rank(s)" in gpu_taken("A")
    assert gpu_taken("A", share_gpus=True) == "A"
    assert "Rank 0 has a GPU, and rank 1 has none" in gpu_taken(["A", ""][rank])
    assert f"Rank 1 on {HOST} failed: There is no usable GPU" in gpu_taken(["A", ""][rank], device="cuda")
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]  # As under mp.spawn.
    assert gpu_taken("ABC") == "AB"[rank]
    assert gpu_taken("ABC", current=[2, 0][rank]) == "CA"[rank]
    with join_world("cpu") as ranks:
        assert (ranks.local_rank, ranks.local_size) == (rank, 2)
    socket.gethostname = lambda: f"node{rank}"
    assert gpu_taken("AB") == "A"
    with join_world("cpu") as ranks:
        assert (ranks.local_rank, ranks.local_size) == (0, 1)


def test_each_rank_gets_a_gpu_of_its_own_however_it_was_started():
    Job(choose_gpus_in_every_way, ranks=2).expect(0)


def test_processes_that_start_apart_spread_over_the_gpus(tmp_path):
    take = partial(gpus.least_used_gpu, {f"{tmp_path} {index}": index for index in range(3)})
    with ExitStack() as held:
        assert [held.enter_context(take()) for _ in range(4)] == [0, 1, 2, 0]
        with take() as leaving:
            assert (leaving, held.enter_context(take())) == (1, 2)
        assert held.enter_context(take()) == 1


def train_in_own_group(options, store):
    rank = int(os.environ["RANK"])
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    with pytest.raises(gan_ddp.UserError, match=f"^Rank 1 on {HOST} failed: Unknown optim"):
        gan_ddp.train(gan_ddp.load_config(None, [*options, *["optim.generator.name=nadir"] * rank]))
    gan_ddp.train(gan_ddp.load_config(None, options))
    dist.barrier()


def test_a_users_own_group_survives_a_mistake_and_trains_as_a_launchers(tmp_path):
    Job(train_in_own_group, [*TOY, f"run.dir={tmp_path / 'own'}"], tmp_path / "store", ranks=2).expect(0)
    assert_identical(latest(tmp_path / "own"), train(tmp_path / "launched", ranks=2))


def as_node(argv, fault=None):
    """A rank with a node to itself, so that it reports. `fault` names a function that crashes."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")

    def fail(*_, **__):
        raise RuntimeError("CUDA error: unknown error")

    if fault:
        setattr(build, fault, fail)
    return main(argv)


@pytest.mark.parametrize(
    ("culprit", "mistake", "cause"),
    [
        (1, "--config=absent.yaml", "absent.yaml"),  # Before the ranks meet.
        (0, "optim.generator.name=nadir", "nadir"),  # Outside any agreement, on the rank that holds the store.
        (2, "data.source=absent", "absent"),
    ],
)
def test_a_mistake_on_one_node_is_named_once_on_each(tmp_path, culprit, mistake, cause):
    argv = ["train", *TOY, f"run.dir={tmp_path / 'run'}"]
    job = Job(as_node, ranks=3, rank_args=[([*argv, *[mistake] * (rank == culprit)],) for rank in range(3)])
    lines = job.expect(2).splitlines()
    assert len(lines) == 3 and all(cause in line and line.count("failed:") <= 1 for line in lines), lines
    assert all(line.startswith(f"error: Rank {culprit} on {HOST} failed: ") for line in lines[culprit == 0 :])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("strategy", "fault"), [("ddp", "Feed"), ("ps", "plan_phases"), ("fsdp", "Feed")])
def test_a_crash_has_one_traceback_and_the_other_ranks_name_it(tmp_path, strategy, fault):
    argv = ["train", *TOY, f"strategy.name={strategy}", f"run.dir={tmp_path}"]
    job = Job(as_node, ranks=3, rank_args=[(argv,), (argv, fault), (argv,)])
    assert job.wait() == [1, 1, 1]
    assert job.output.count(f"error: Rank 1 on {HOST} failed: RuntimeError: CUDA error: unknown error\n") == 2
    assert job.output.count("Traceback") == job.output.count("This happened on rank 1") == 1


def agree_twice():
    """As when a failed evaluation is raised again, once the run is saved."""

    def fail_with(error):
        if error:
            raise error

    expected = ["^Rank 1 on [^:]* failed: OSError: gone$", "^gone"][os.environ["RANK"] == "1"]
    with pytest.raises(Exception, match=expected), join_world("cpu") as ranks:
        try:
            ranks.together(partial(fail_with, OSError("gone") if ranks.rank == 1 else None))
        except Exception as error:
            ranks.together(partial(fail_with, error))


def test_an_error_that_is_passed_round_twice_still_names_only_its_own_rank():
    Job(agree_twice, ranks=3).expect(0)


def fail_while_the_other_works():
    failures._PATIENCE /= 5
    with pytest.raises(gan_ddp.UserError, match=r"no such loss$"), join_world("cpu") as ranks:
        if ranks.is_leader:
            raise gan_ddp.UserError("no such loss")
        ranks.together(lambda: time.sleep(3))


def test_a_rank_that_is_busy_for_long_still_hears_the_cause():
    Job(fail_while_the_other_works, ranks=2).expect(0)


def fail_unheard(argv):
    failures._PATIENCE /= 20
    if os.environ["RANK"] == "0":
        setup.build_strategy = lambda *_: time.sleep(2) or sys.exit(2)
    return main(argv)


def test_a_rank_that_nobody_hears_reports_for_itself():
    assert f"error: Rank 1 on {HOST} failed: " in Job(fail_unheard, ["train", "train.batch_size=7"], ranks=2).expect(2)


def test_joining_leaves_tracebacks_without_prefixes():
    hook = sys.excepthook
    with join_world("cpu"):
        pass
    assert sys.excepthook is hook


@pytest.mark.parametrize(
    ("setting", "suited"),
    [
        ("", []),
        ("eth", ["eth1", "eth10"]),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^docker,eth", ["ib0"]),
        ("^=eth1", ["eth10", "ib0", "docker0"]),
        ("lo", ["lo"]),
    ],
)
def test_nccls_interface_is_read_in_nccls_syntax(monkeypatch, setting, suited):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert list(filter(_suits_nccl, ["lo", "eth1", "eth10", "ib0", "docker0"])) == suited


@pytest.fixture
def nodes():
    """Two network namespaces with two links, `slow` and `fast`. A third interface, `island`, leads nowhere."""
    names = [f"gan{os.getpid()}{letter}" for letter in "ab"]

    def ip(words):
        return subprocess.run(["ip", *words.split()], check=not words.startswith("netns add")).returncode

    with ExitStack() as cleanup:
        for name in names:
            if not shutil.which("ip") or ip(f"netns add {name}"):
                pytest.skip("network namespaces need root and iproute2")
            cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link add island type veth peer name shore")
        for link in ("fast", "slow"):
            ip(f"link add {link} netns {names[0]} type veth peer name {link} netns {names[1]}")
        for node, name in enumerate(names):
            for link, net in {"slow": 0, "fast": 1, "island": 2 + node}.items():
                ip(f"-n {name} address add 10.213.{net}.{node + 1}/24 dev {link}")
            for link in ("lo", "slow", "fast", "island", "shore"):
                ip(f"-n {name} link set {link} up")
        yield names


def connect_in_every_way(namespace):
    with Path("/run/netns", namespace).open() as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    rank = int(os.environ["RANK"])
    os.environ["MASTER_ADDR"] = "10.213.0.1"

    def interface(seconds=60, **variables):
        os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
        with mock.patch.dict(os.environ, variables):
            try:
                with join_world("cpu", seconds) as ranks:
                    assert ranks.gather(rank) == [0, 1]
                    return os.environ["GLOO_SOCKET_IFNAME"]
            except (gan_ddp.UserError, gan_ddp.TrainingError) as error:
                return str(error)

    assert interface() == interface(NCCL_SOCKET_IFNAME="^docker") == "slow"
    assert interface(MASTER_ADDR=["127.0.0.1", "10.213.0.1"][rank]) == "slow"  # As /etc/hosts often has it.
    assert interface(NCCL_SOCKET_IFNAME="fa") == "fast"
    assert interface(NCCL_SOCKET_IFNAME="island", GLOO_SOCKET_IFNAME="fast") == "fast"
    assert "failed: GLOO_SOCKET_IFNAME names 'fsat'" in interface(GLOO_SOCKET_IFNAME=["fast", "fsat"][rank])
    world._LEAST_JOIN_TIMEOUT *= 0
    refusal = interface(5, NCCL_SOCKET_IFNAME="island")
    assert "through island" in refusal and "set GLOO_SOCKET_IFNAME" in refusal, refusal


def test_gloo_finds_the_interface_between_two_nodes(nodes):
    job = Job(connect_in_every_way, ranks=2, rank_args=[(name,) for name in nodes])
    assert job.wait() == [0, 0], job.output
