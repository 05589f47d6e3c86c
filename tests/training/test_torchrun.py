"""The real launcher, as users type it."""

import signal

import psutil
import pytest
from launching import PATIENCE, TOY, assert_identical, latest, metrics, saved_steps, torchrun, train, wait_until
from toys import sabotage

pytestmark = pytest.mark.slow


def test_max_restarts_recovers_from_a_killed_rank(tmp_path):
    options = ["checkpoint.every=2", sabotage("SIGKILL", 5, ranks=[1], once=tmp_path / "killed")]
    launcher = ("--standalone", "--nproc-per-node=2", "--max-restarts=1")
    agent = torchrun(*TOY, *options, f"run.dir={tmp_path / 'run'}", options=launcher)
    output, _ = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 0, output
    assert "Resuming" in output
    assert_identical(latest(tmp_path / "run"), train(tmp_path / "whole", *options, ranks=2))


def test_a_mistake_is_reported_once_and_leaves_nothing_behind(tmp_path):
    output, _ = torchrun(*TOY, "train.batch_size=7", f"run.dir={tmp_path / 'run'}").communicate(timeout=PATIENCE)
    assert output.count("cannot be split evenly over 2 training ranks. Use 6 or 8.") == 1
    assert "exitcode: 2" in output
    assert "UserError" not in output
    assert not (tmp_path / "run").exists()


def test_a_hung_up_or_killed_launcher_makes_its_ranks_save_and_exit(tmp_path):
    command = [*TOY, "train.steps=1000000", sabotage("dawdle", 1, 10**6), f"run.dir={tmp_path}"]
    agent = torchrun(*command)
    wait_until(lambda: metrics(tmp_path))
    agent.stdout.close()  # As when a terminal closes, nothing can be printed any more.
    agent.send_signal(signal.SIGHUP)
    agent.wait(PATIENCE)
    (step,) = saved_steps(tmp_path)
    assert step >= metrics(tmp_path)[-1]["step"]

    agent = torchrun(*command)
    wait_until(lambda: metrics(tmp_path)[-1]["step"] > step)
    ranks = psutil.Process(agent.pid).children()
    assert len(ranks) == 2
    agent.kill()
    agent.communicate(timeout=PATIENCE)  # Returns once the ranks have closed their output.
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))
    assert saved_steps(tmp_path)[-1] > step
