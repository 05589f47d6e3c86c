"""A launch destroys nothing that an earlier one made, and whatever ends a run between steps saves it first."""

import json
import os
import pty
import resource
import shutil
import signal
import sys
import time

import pytest
import torch
from launching import TOY, Job, assert_identical, latest, metrics, saved_steps, start, start_python, without_speed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import sabotage

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.evaluation import distances
from gan_ddp.evaluation.sampling import Probe
from gan_ddp.storage.runs.folder import append

pytestmark = pytest.mark.slow

SCORED = [*TOY, "eval={every: 2, samples: 16}", "checkpoint.every=3", "log.sample_every=2", "train.steps=8"]


def train(run_dir, *overrides, callbacks=()):
    gan_ddp.train(gan_ddp.load_config(None, [*SCORED, *overrides, f"run.dir={run_dir}"]), callbacks=callbacks)


def best(run_dir, name="best.pt"):
    return torch.load(run_dir / "checkpoints" / name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def scores(monkeypatch):
    """The scores that the coming evaluations give."""
    coming = []
    monkeypatch.setattr(distances, "sliced_wasserstein", lambda *_: coming.pop(0))
    return coming


@pytest.fixture
def run(tmp_path, scores):
    """Eight steps, with checkpoints of 3, 6 and 8, and the best at 4."""
    scores += [5, 3, 4, 4]
    train(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("left", [[], [3]])
def test_a_run_goes_on_from_best_pt_when_that_is_the_newest(run, scores, left):
    whole, lines, kept = latest(run), metrics(run), contents(run)
    for step in {3, 6, 8}.difference(left):
        (run / "checkpoints" / f"step-{step:08d}.pt").unlink()
    scores += [4, 4]
    train(run)
    assert_identical(latest(run), whole)
    assert metrics(run)[:2] == lines[:2] and without_speed(metrics(run)) == without_speed(lines)
    assert (run / "checkpoints/best.pt").read_bytes() == kept[run / "checkpoints/best.pt"]
    aside = run / "superseded" / "after-step-00000004"
    assert metrics(aside) == lines[2:]
    assert (aside / "step-00000008.png").read_bytes() == kept[run / "samples/step-00000008.png"]


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("steps", [[6, 8], [3, 6, 8]])
def test_a_run_as_a_model_is_best_pt_when_that_is_its_newest_sound_checkpoint(run, spoil, steps):
    for step in steps:
        spoil(run / f"checkpoints/step-{step:08d}.pt")
    torch.testing.assert_close(gan_ddp.load_generator(run, trust_code=True).state_dict(), best(run)["generator_ema"])


@pytest.mark.parametrize("also", [[], ["samples", "tensorboard"], ["metrics.jsonl", "config.yaml", "samples"]])
def test_a_run_without_checkpoints_is_refused_and_left_alone(run, also):
    for path in (run / name for name in ["checkpoints", *also]):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(run)
    with pytest.raises(gan_ddp.UserError, match="no checkpoint to resume from"):
        train(run)
    assert contents(run) == before


def test_a_run_killed_before_its_first_checkpoint_starts_again(tmp_path):
    killer = sabotage("SIGKILL", 5, once=tmp_path / "killed")
    assert start(tmp_path / "run", killer).wait() == [-signal.SIGKILL]
    lines = metrics(tmp_path / "run")
    assert "Finished" in start(tmp_path / "run", killer).expect(0)
    assert metrics(tmp_path / "run/superseded/after-step-00000000") == lines != []


def test_a_sound_best_pt_stands_in_for_damaged_checkpoints(run, scores, capsys):
    for path in run.glob("checkpoints/step-*"):
        path.write_bytes(b"")
    scores += [4, 4]
    train(run)
    assert "from step 4" in capsys.readouterr().err
    assert len(list(run.glob("checkpoints/*.damaged"))) == 3


@pytest.mark.parametrize("change", ["eval.metric=kid", "eval.samples=24"])
def test_scores_of_another_kind_do_not_cost_the_best_model(run, scores, change):
    before = best(run)
    scores += [9]
    train(run, change, "train.steps=10")
    assert best(run)["step"] == 10
    assert_identical(best(run, "best-step-00000004.pt"), before)


def test_the_best_score_outlives_a_launch_without_evaluation(run, scores):
    train(run, "eval.every=0", "train.steps=9")
    scores += [9]
    train(run, "train.steps=10")
    assert best(run)["step"] == 4


def test_an_extended_run_stops_early_where_a_longer_one_does(tmp_path, scores):
    scores += [5, 1, 4, 4]  # The second is measured only because the run ends at step 3.
    train(tmp_path, "eval.patience=1", "train.steps=3")
    train(tmp_path, "eval.patience=1", "train.steps=20")
    assert (latest(tmp_path)["step"], best(tmp_path)["step"]) == (6, 3)


def test_a_damaged_line_does_not_take_later_metrics_with_it(run, scores):
    lines = metrics(run)
    (run / "metrics.jsonl").write_text("".join(f"\0\0\n{json.dumps(line)}\n" for line in lines))
    scores += [9]
    train(run, "train.steps=10")
    assert metrics(run)[:4] == lines


def disturbed_evaluation(argv, at, deed):
    """The last rank meets the `deed` in the evaluation of step `at`, which then has minutes to go on all ranks."""
    from gan_ddp.training.callbacks.scoring import Scorer

    score = Scorer.on_step

    def slowly(scorer, run):
        def crawl(*_):
            if run.group.rank == run.group.size - 1:
                os.kill(os.getpid(), getattr(signal, deed)) if deed.startswith("SIG") else 1 / 0
            time.sleep(0.3)
            return generate(*_)

        if run.step == at:
            generate, Probe.outputs, scorer.evaluator.sample_count = Probe.outputs, crawl, 10**5
        score(scorer, run)

    Scorer.on_step = slowly
    return main(argv)


def test_evaluations_that_are_cut_short_lose_nothing_and_are_made_again(tmp_path):
    options = [*SCORED, "model.args.norm=true", "schedule={name: plateau, patience: 0, threshold: 0.5}", "log.every=3"]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    for at, deed, statuses in [
        (2, "error", [1, 1]),
        (4, "SIGTERM", [0, 0]),
        (6, "SIGKILL", [1, -9]),
        (8, "SIGHUP", [0, 0]),
    ]:
        job = Job(disturbed_evaluation, ["train", *options, f"run.dir={broken}"], at, deed, ranks=2)
        assert job.wait() == statuses, job.output
        assert latest(broken)["step"] == at and "Finished" not in job.output
    for folder in (broken, whole):
        assert "Finished at step 8" in start(folder, ranks=2, base=options).expect(0)
    assert_identical(latest(broken), latest(whole))
    assert_identical(best(broken), best(whole))
    assert latest(whole)["schedule"]["plateau"]["multiple"] < 1
    assert without_speed(metrics(broken)) == without_speed(metrics(whole))
    assert len(list(broken.glob("samples/*"))) == 4
    assert not (broken / "superseded").exists() and not list(broken.glob("checkpoints/best-*"))


def test_an_evaluation_that_is_made_again_may_end_the_run(tmp_path, scores):
    options = ["eval.patience=1", "log.every=100"]
    scores += [1]
    with pytest.raises(IndexError):  # The second evaluation fails.
        train(tmp_path / "broken", *options)
    scores += [2, 1, 2]
    for name in ("broken", "whole"):
        train(tmp_path / name, *options)
    assert without_speed(metrics(tmp_path / "broken")) == without_speed(metrics(tmp_path / "whole"))
    assert latest(tmp_path / "broken")["step"] == 4


class At:
    """A callback that does something after a step."""

    def __init__(self, step, deed, rank=0):
        self.step, self.deed, self.rank = step, deed, rank

    def on_step(self, run):
        if (run.step, run.rank) == (self.step, self.rank):
            self.deed(run)


def fail(run):
    raise ConnectionError("the tracker is down")


def test_a_callback_that_fails_on_one_rank_saves_first(tmp_path):
    job = start_python(tmp_path, *TOY, ranks=2, callbacks=[At(3, fail, rank=1)])
    assert job.wait() == [1, 1]
    assert "ConnectionError: the tracker is down" in job.output
    assert saved_steps(tmp_path) == [3]


def with_lost_output(run_dir, how, interrupt):
    def lose_output(run):
        reader, writer = pty.openpty() if how == "terminal" else os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(os.open("/dev/full", os.O_WRONLY) if how == "full" else writer, descriptor)
        if interrupt:
            os.kill(os.getpid(), signal.SIGINT)

    sys.stdout, sys.stderr = open(1, "w", closefd=False), open(2, "w", closefd=False)  # noqa: SIM115
    try:
        train(run_dir, callbacks=[At(3, lose_output), At(5, lambda run: print("mine", flush=True))])
    except KeyboardInterrupt:
        return 130


@pytest.mark.parametrize(("how", "interrupt"), [("pipe", False), ("pipe", True), ("terminal", False), ("full", False)])
def test_output_that_nobody_reads_costs_nothing(tmp_path, how, interrupt):
    Job(with_lost_output, tmp_path, how, interrupt).expect(130 if interrupt else 0)
    assert latest(tmp_path)["step"] == (3 if interrupt else 8)


def test_logs_that_cannot_be_written_have_gaps_and_the_run_goes_on(tmp_path, capsys):
    names = ["metrics.jsonl", "samples", "tensorboard"]

    def block(run):
        for name in names:
            (tmp_path / name).rename(tmp_path / f"{name}.away")
            (tmp_path / name).symlink_to("/dev/full")

    def mend(run):
        for name in names:
            (tmp_path / name).unlink()
            (tmp_path / f"{name}.away").rename(tmp_path / name)

    train(tmp_path, callbacks=[At(3, block), At(7, mend)])
    assert capsys.readouterr().err.count("Cannot write") == 3
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [line["step"] for line in metrics(tmp_path)] == [event.step for event in board.Scalars("loss/d")] == [2, 8]
    assert latest(tmp_path)["step"] == 8


def test_folders_that_are_deleted_under_a_run_are_made_again(tmp_path):
    train(tmp_path / "run", callbacks=[At(2, lambda run: shutil.rmtree(run.path))])
    assert saved_steps(tmp_path / "run") == [3, 6, 8] and len(metrics(tmp_path / "run")) == 4
    assert len(EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss/d")) == 4


def test_a_checkpoint_that_cannot_be_written_stops_the_run_with_one_that_can(tmp_path):
    blocked = At(1, lambda run: (tmp_path / "checkpoints/best.pt").mkdir())
    with pytest.raises(gan_ddp.TrainingError, match=r"Cannot write .*best\.pt"):
        train(tmp_path, "checkpoint.every=1000", "eval.every=5", "train.steps=1000", callbacks=[blocked])
    assert latest(tmp_path)["step"] >= 5


def append_past_the_limit(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    append(path, b"whole\n")
    with pytest.raises(OSError, match="too large"):
        append(path, b"torn" * 1000)


def test_a_record_that_does_not_fit_leaves_no_part_behind(tmp_path):
    Job(append_past_the_limit, tmp_path / "log").expect(0)
    assert (tmp_path / "log").read_bytes() == b"whole\n"
