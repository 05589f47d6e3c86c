"""Signals, dead ranks, full disks, damaged files and infinite gradients."""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
from functools import partial

import pytest
import torch
from launching import TOY, Job, assert_identical, latest, metrics, saved_steps, start, train, wait_until
from toys import sabotage

from gan_ddp.cli.main import main
from gan_ddp.training import build

pytestmark = pytest.mark.slow

ENDLESS = "train.steps=1000000"


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, [1]) for name in ("SIGTERM", "SIGINT", "SIGUSR1")),
        *((name, [0, 1]) for name in ("SIGTERM", "SIGINT", "SIGHUP")),
    ],
)
def test_a_signal_makes_all_ranks_finish_the_step_save_and_exit(tmp_path, name, ranks):
    assert "Stopped and saved at step 3" in start(tmp_path, sabotage(name, 3, ranks=ranks), ranks=2).expect(0)
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("name", ["SIGQUIT", "SIGUSR2", "SIGXCPU"])
def test_the_signals_of_other_schedulers_save_too(tmp_path, name):
    assert "Stopped and saved at step 3" in start(tmp_path, sabotage(name, 3)).expect(0)


def under_nohup(argv):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return main(argv)


def test_nohup_keeps_its_meaning(tmp_path):
    assert "Finished" in Job(under_nohup, ["train", *TOY, sabotage("SIGHUP", 3), f"run.dir={tmp_path}"]).expect(0)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_dead_or_frozen_rank_ends_the_job_with_a_clear_error(tmp_path, name):
    options = ["train.timeout_seconds=8", "checkpoint.every=2"]
    job = start(tmp_path, sabotage(name, 4, ranks=[1]), *options, ranks=2)
    assert job.wait([0]) == [1]
    assert "lost contact with another rank" in job.output
    assert "Traceback" not in job.output
    assert saved_steps(tmp_path) == [2]


def with_reader_processes(argv, start_method):
    """As beside a GPU. torchrun signals the rank's whole process group."""
    os.setsid()
    build.Batches = partial(build.Batches, workers=1)
    multiprocessing.set_start_method(start_method, force=True)
    return main(argv)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_reader_processes_survive_the_signal_that_stops_the_run(tmp_path, start_method):
    job = Job(
        with_reader_processes,
        ["train", *TOY, ENDLESS, sabotage("dawdle", 1, 10**6), f"run.dir={tmp_path}"],
        start_method,
    )
    wait_until(lambda: metrics(tmp_path) or not job.processes[0].is_alive())
    os.killpg(job.processes[0].pid, signal.SIGTERM)
    assert "Stopped and saved" in job.expect(0)


def die_in_the_third_save(argv):
    save, calls = torch.save, []

    def interrupted(state, file, **options):
        if isinstance(state, dict) and "format_version" in state and (calls.append(1) or len(calls) == 3):
            file.write(b"PK half a file")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(state, file, **options)

    torch.save = interrupted
    return main(argv)


def test_a_kill_in_mid_save_leaves_the_checkpoint_before(tmp_path):
    options = ["checkpoint.every=1", "checkpoint.keep=1"]
    job = Job(die_in_the_third_save, ["train", *TOY, *options, f"run.dir={tmp_path / 'run'}"], ranks=2)
    assert job.wait()[0] == -signal.SIGKILL
    assert saved_steps(tmp_path / "run") == [2]
    assert_identical(train(tmp_path / "run", *options, ranks=2), train(tmp_path / "whole", *options, ranks=2))
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000006.pt"]


def cut_short(content, weight):
    return content[: len(content) // 2]


def flip_a_bit_in_a_weight(content, weight):
    at = content.index(weight.numpy().tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit_in_a_weight])
def test_a_damaged_checkpoint_is_kept_aside_and_the_one_before_is_used(tmp_path, damage):
    whole = train(tmp_path, "checkpoint.every=2")
    newest = tmp_path / "checkpoints" / "step-00000006.pt"
    newest.write_bytes(damaged := damage(newest.read_bytes(), whole["generator"]["layers.0.weight"]))
    output = start(tmp_path, "checkpoint.every=2", ranks=1).expect(0)
    assert "step-00000006.pt is damaged" in output
    assert "from step 4" in output
    assert newest.with_name("step-00000006.pt.damaged").read_bytes() == damaged
    assert_identical(latest(tmp_path), whole)


def test_a_run_with_only_damaged_checkpoints_does_not_silently_start_again(tmp_path):
    train(tmp_path)
    (tmp_path / "checkpoints" / "step-00000006.pt").write_bytes(b"")
    assert "Every checkpoint" in start(tmp_path).expect(2)
    assert len(metrics(tmp_path)) == 3


def with_small_files(argv):
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))
    return main(argv)


def test_a_failed_write_stops_all_ranks_with_its_cause(tmp_path):
    before = train(tmp_path, "checkpoint.keep=1")
    options = [
        ENDLESS,
        "checkpoint={every: 8, keep: 1}",
        "log={every: 100000, sample_every: 100000}",
    ]
    output = Job(with_small_files, ["train", *TOY, *options, f"run.dir={tmp_path}"], ranks=2).expect(1)
    assert output.count("step-00000008.pt: File too large") == 1
    assert_identical(latest(tmp_path), before)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


@pytest.fixture
def small_disk(tmp_path):
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "none", tmp_path]).returncode
    ):
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_harms_no_earlier_checkpoint(small_disk):
    output = start(small_disk, ENDLESS, "checkpoint={every: 1, keep: 1000}", ranks=2).expect(1)
    assert output.count("No space left on device") == 1
    assert latest(small_disk)["step"] == len(saved_steps(small_disk)) > 2


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "run", ranks=2).expect(2).count("Cannot write to run.dir") == 1


def test_a_folder_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "would be lost" in start(tmp_path).expect(2)
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "sgd, momentum: 0.9"])
@pytest.mark.parametrize("step", [1, 3])
def test_an_infinite_gradient_on_one_rank_makes_all_skip_that_update(tmp_path, optimizer, step):
    options = [
        "model.args.norm=true",
        f"optim.discriminator={{name: {optimizer}}}",
        sabotage("infinity", step, ranks=[1]),
    ]
    before = train(tmp_path, *options, f"train.steps={step - 1}", ranks=2) if step > 1 else None
    skipped = train(tmp_path, *options, f"train.steps={step}", ranks=2)
    assert metrics(tmp_path)[-1]["skipped_updates"] == 0.5
    if before:
        assert torch.equal(skipped["discriminator"]["layers.0.weight"], before["discriminator"]["layers.0.weight"])
        assert_identical(*(each["strategy"]["optimizers"]["discriminator"] for each in (skipped, before)))
    after = train(tmp_path, *options, ranks=2)
    assert not torch.equal(after["discriminator"]["layers.0.weight"], skipped["discriminator"]["layers.0.weight"])
    assert all(buffer.isfinite().all() for rank in after["ranks"] for buffer in rank["discriminator"].values())


def test_persistent_infinities_stop_the_run_and_spare_the_last_good_checkpoint(tmp_path):
    options = [ENDLESS, "checkpoint={every: 1, keep: 1}", sabotage("infinity", 4, 10**6, ranks=[1])]
    assert start(tmp_path, *options, ranks=2).expect(1).count("not finite 20 times in a row") == 1
    assert saved_steps(tmp_path) == [3, 4]  # One skipped update alone is no reason not to save.


def test_fp16_lowers_its_loss_scale_after_an_overflow(tmp_path):
    options = ["train.precision=fp16", "log.every=1", "train.steps=3"]
    scales = train(tmp_path / "fp16", *options, sabotage("infinity", 3))["strategy"]["loss_scales"]
    assert scales["discriminator"]["factor"] == scales["generator"]["factor"] / 2 == 2**13
    train(tmp_path / "fp32", "log.every=1")
    first_norms = [metrics(tmp_path / name)[0]["grad_norm/g"] for name in ("fp16", "fp32")]
    assert first_norms[0] == pytest.approx(first_norms[1], rel=0.02)


def test_replicas_that_drift_apart_are_caught_before_they_are_saved(tmp_path):
    output = start(tmp_path, "checkpoint.every=2", sabotage("drift", 3, ranks=[1]), ranks=2).expect(1)
    assert "discriminator.layers.0.weight differs between ranks 0 and 1" in output
    assert saved_steps(tmp_path) == [2]


def test_a_second_launch_into_a_live_folder_is_refused(tmp_path):
    first = start(tmp_path, ENDLESS, sabotage("dawdle", 1, 10**6))
    wait_until(lambda: metrics(tmp_path))
    assert "Another launch is training" in start(tmp_path, ENDLESS).expect(2)
    first.signal(signal.SIGTERM)
    first.expect(0)
    steps = [line["step"] for line in metrics(tmp_path)]
    assert steps == list(range(2, steps[-1] + 1, 2))
