"""A run that is stopped and launched again ends as if it had never been stopped."""

import signal

import pytest
import torch
from launching import (
    TOY,
    Job,
    assert_identical,
    assert_same_weights,
    latest,
    metrics,
    saved_steps,
    start,
    train,
    without_speed,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import sabotage

from gan_ddp.cli.main import main

pytestmark = pytest.mark.slow

# Everything that has state.
STATEFUL = [
    *TOY,
    "model.args={norm: true, noise: 0.1}",
    "augment={name: ada, probability: 0.3, ramp_images: 100, every: 3}",
    "loss.regularizers={r1: {every: 2}, path_length: {every: 3}, lecam: {}}",
    "schedule={name: plateau, metric: loss/g, patience: 0, threshold: 0.5, warmup_steps: 2}",
    "data.flip=true",
    "train.steps=14",
    "train.micro_batch_size=3",
    "checkpoint.every=5",
    "log.every=3",
    "log.sample_every=2",
    "eval={every: 4, samples: 16}",
]


@pytest.mark.parametrize(
    ("ranks", "extra"),
    [
        (1, ["train.precision=fp16"]),
        (2, ["train.precision=bf16"]),
        (3, ["strategy={bucket_megabytes: 0.0005}"]),
    ],
)
def test_a_killed_run_ends_bit_for_bit_the_same(tmp_path, ranks, extra):
    killer = sabotage("SIGKILL", 9, once=tmp_path / "killed")
    job = start(tmp_path / "broken", killer, *extra, ranks=ranks, base=STATEFUL)
    assert job.wait()[0] == -signal.SIGKILL
    assert metrics(tmp_path / "broken")[-1]["step"] == 8
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')

    newest = max(5, torch.load(tmp_path / "broken" / "checkpoints" / "best.pt")["step"])
    assert f"from step {newest}" in start(tmp_path / "broken", killer, *extra, ranks=ranks, base=STATEFUL).expect(0)
    whole = train(tmp_path / "whole", killer, *extra, ranks=ranks, base=STATEFUL)
    assert_identical(latest(tmp_path / "broken"), whole)
    assert whole["schedule"]["plateau"]["multiple"] < 1
    assert without_speed(metrics(tmp_path / "broken")) == without_speed(metrics(tmp_path / "whole"))
    board = EventAccumulator(str(tmp_path / "broken" / "tensorboard"), {"images": 0, "scalars": 0}).Reload()
    assert [event.step for event in board.Scalars("loss/d")] == [3, 6, 9, 12, 14]
    assert [event.step for event in board.Images("samples")] == list(range(2, 15, 2))


def test_raising_the_steps_extends_a_run_and_a_finished_one_says_so(tmp_path):
    train(tmp_path / "extended", "train.steps=7", base=STATEFUL)
    before = {path: path.read_bytes() for path in (tmp_path / "extended").rglob("*") if path.is_file()}
    assert "already finished" in start(tmp_path / "extended", "train.steps=7", base=STATEFUL).expect(0)
    assert before == {path: path.read_bytes() for path in (tmp_path / "extended").rglob("*") if path.is_file()}

    assert "changed train.steps: 7 -> 14" in start(tmp_path / "extended", base=STATEFUL).expect(0)
    assert_same_weights(latest(tmp_path / "extended"), train(tmp_path / "whole", base=STATEFUL), tolerance=0)


def test_resumes_on_another_number_of_ranks_at_the_same_place(tmp_path):
    for ranks, steps in [(2, 3), (3, 5), (1, 8)]:
        moved = train(tmp_path / "moved", "train.precision=fp64", f"train.steps={steps}", ranks=ranks)
    assert_same_weights(moved, train(tmp_path / "whole", "train.precision=fp64", "train.steps=8"))


def test_harmless_changes_take_effect_and_are_reported(tmp_path):
    before = train(tmp_path)
    changes = ["train.steps=8", "optim.generator.lr=0", "train.batch_size=4", "loss.regularizers.lecam.weight=1"]
    assert "changed optim.generator.lr: 0.001 -> 0.0" in start(tmp_path, *changes, ranks=2).expect(0)
    assert_same_weights(latest(tmp_path), before, tolerance=0, nets=["generator"])
    assert latest(tmp_path)["feed"]["position"] == 6 * 12 + 2 * 4
    assert metrics(tmp_path)[-1]["lr/g"] == 0


def test_changes_that_would_spoil_the_run_are_refused_by_name(tmp_path):
    train(tmp_path)
    config = (tmp_path / "config.yaml").read_text()
    for change in [
        "model.args.norm=true",
        "run.seed=1",
        "optim.generator.name=sgd",
        "loss.name=hinge",
        "run.init_from=x",
    ]:
        assert change.split("=")[0] in start(tmp_path, "train.steps=9", change).expect(2)
    assert "data.args.seed" in start(tmp_path, "train.steps=9", "data.args.seed=1", ranks=2).expect(2)
    assert saved_steps(tmp_path) == [6]
    assert (tmp_path / "config.yaml").read_text() == config


def test_the_stored_configuration_repeats_the_run(tmp_path):
    first = train(tmp_path / "first", base=STATEFUL)
    assert_identical(train(tmp_path / "second", base=["--config", str(tmp_path / "first" / "config.yaml")]), first)


def test_a_node_that_cannot_see_the_folder_gets_the_checkpoint_from_rank_0(tmp_path):
    train(tmp_path / "seen", ranks=2)
    commands = [(["train", *TOY, "train.steps=9", f"run.dir={tmp_path / name}"],) for name in ("seen", "elsewhere")]
    Job(main, ranks=2, rank_args=commands).expect(0)
    assert_identical(latest(tmp_path / "seen"), train(tmp_path / "whole", "train.steps=9", ranks=2))
    assert not (tmp_path / "elsewhere").exists()


def test_fine_tuning_starts_from_the_weights_and_freezes_layers(tmp_path):
    source = train(tmp_path / "source")
    tuning = [
        f"run.init_from={tmp_path / 'source'}",
        "run.freeze_d_layers=1",
        "data.args.seed=1",
        "optim.generator.lr=0",
    ]
    tuned = train(tmp_path / "tuned", *tuning, ranks=2)
    assert tuned["step"] == 6
    assert any(
        torch.equal(tuned["generator"]["layers.0.weight"], source[net]["layers.0.weight"])
        for net in ("generator", "generator_ema")
    )
    assert torch.equal(tuned["discriminator"]["layers.0.weight"], source["discriminator"]["layers.0.weight"])
    assert not torch.equal(tuned["discriminator"]["layers.2.weight"], source["discriminator"]["layers.2.weight"])


def test_a_run_keeps_its_own_settings_and_says_so(tmp_path, capsys):
    def launch(*overrides):
        assert main(["train", *TOY, f"run.dir={tmp_path}", *overrides]) == 0
        return capsys.readouterr().err

    launch("train={reuse_fakes: true, profile: false, timeout_seconds: 99}", "optim.generator.lr=0.5")
    assert "optim.generator.lr: 0.5 -> 0.25" in launch("optim.generator.lr=0.25")  # It has finished, and ignores that.
    assert "keeps its own optim.generator.lr=0.5, train.reuse_fakes=True" in launch("train.steps=7")
    assert latest(tmp_path)["config"]["train"]["timeout_seconds"] == 300

    assert main(["train", f"run.dir={tmp_path}", "train.steps=8"]) == 2
    assert "run.trust_code=true" in capsys.readouterr().err
    assert main(["train", f"run.dir={tmp_path}", "train.steps=8", "run.trust_code=true"]) == 0
    assert (metrics(tmp_path)[-1]["step"], metrics(tmp_path)[-1]["lr/g"]) == (8, 0.5)
    assert main(["train", "--config", "sngan", *TOY, f"run.dir={tmp_path}", "train.steps=9"]) == 2
    assert "loss.name: non_saturating -> hinge" in capsys.readouterr().err


def test_a_run_inside_its_data_folder_resumes_or_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "cats").mkdir()
    for number in range(12):
        Image.new("L", (4, 4), number).save(tmp_path / f"cats/{number}.png")
    command = ["train", *TOY, f"data.source={tmp_path}", "data.channels=1", "log.sample_every=1"]
    for taken in (tmp_path, tmp_path / "cats"):
        assert main([*command, f"run.dir={taken}"]) == 2
        assert "holds data" in capsys.readouterr().err
    for steps in (1, 2):
        assert main([*command, f"run.dir={tmp_path / 'runs/mine'}", f"train.steps={steps}"]) == 0
        (tmp_path / "runs/mine/metrics.jsonl").unlink()
        assert "12 of 12 images are smaller than 8 pixels" in (output := capsys.readouterr().err)
        assert "data.resolution=4 suits" in output


def test_a_fine_tuning_run_says_what_it_keeps_and_not_what_followed_from_its_model(tmp_path, capsys):
    options = ["train", "run.init_from=fashion", f"run.dir={tmp_path}", "eval.every=0", "train.batch_size=2"]
    assert main([*options, "train.steps=1", "optim.generator.lr=0.05"]) == 0
    assert main([*options, "train.steps=2"]) == 0
    assert "keeps its own optim.generator.lr=0.05. " in capsys.readouterr().err


def test_the_environment_cannot_change_what_a_run_is(tmp_path, capsys, monkeypatch):
    options = ["train", *TOY, f"run.dir={tmp_path}", "loss.name=${oc.env:LOSS}"]
    for loss, steps, status in [("hinge", 1, 0), ("hinge", 2, 0), ("least_squares", 3, 2)]:
        monkeypatch.setenv("LOSS", loss)
        assert main([*options, f"train.steps={steps}"]) == status
    assert "loss.name: the environment gives it another value" in capsys.readouterr().err
