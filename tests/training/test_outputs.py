"""What a user sees of a run."""

import os
import pty
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import toys
from launching import TOY, Job, latest, metrics, start
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.config.recipes import list_recipes
from gan_ddp.models import list_models

pytestmark = pytest.mark.slow


def test_the_default_recipe_fills_its_run_folder(tmp_path):
    options = ["train.steps=5", "model.args.width=4", "log.every=2", "log.sample_every=4", "eval.samples=32"]
    output = start(tmp_path, *options, "data.conditional=true", "train.device=cpu", ranks=2, base=[]).expect(0)
    assert output.count("Finished at step 5") == 1
    assert f"gan-ddp sample {tmp_path}" in output
    assert "Training 4/5" in output
    assert "\x1b" not in output

    logged = {"loss/d", "loss/g", "lr/d", "lr/g", "images_per_second", "score/real", "score/fake", "grad_norm/d"}
    assert [line["step"] for line in metrics(tmp_path) if logged <= line.keys()] == [2, 4, 5]
    assert metrics(tmp_path)[-1]["eval/protocol"]["generated_samples"] == 32
    assert sorted(path.name for path in (tmp_path / "samples").iterdir()) == ["step-00000004.png", "step-00000005.png"]
    assert Image.open(tmp_path / "samples" / "step-00000005.png").size == (10 * 34, 8 * 34)
    assert latest(tmp_path)["data"]["class_names"][-1] == "ankle-boot"

    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    assert logged | {"eval/sliced_wasserstein"} <= set(tags["scalars"])
    assert set(tags["images"]) == {"reals", "samples", "nearest", "Images/real", "Images/generated"}
    assert {"config/text_summary", "custom_scalars__config__"} <= set(tags["tensors"])


def on_a_terminal(argv):
    return os.waitstatus_to_exitcode(pty.spawn([sys.executable, "-m", "gan_ddp", *argv], stdin_read=lambda _: b""))


def test_a_terminal_gets_a_progress_bar(tmp_path):
    environment = {"TERM": "xterm", "COLUMNS": 120, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = Job(on_a_terminal, ["train", *TOY, f"run.dir={tmp_path}"], environment=environment).expect(0)
    assert all(part in output for part in ("━", "6/6", "images/s", "loss/d"))


def test_trains_from_python_twice_and_leaves_the_process_as_it_was(tmp_path):
    state = torch.get_rng_state()
    for steps in (2, 4):
        assert (
            gan_ddp.train(gan_ddp.load_config(None, [*TOY, f"run.dir={tmp_path}", f"train.steps={steps}"])) == tmp_path
        )
    assert latest(tmp_path)["step"] == 4
    assert not torch.distributed.is_initialized()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_net_that_needs_the_ordinary_layout_gets_it(tmp_path):
    options = ["model.name=toys:build_with_views", "data.source=builtin:fashion", "data.channels=3"]
    start(tmp_path, *options, ranks=2).expect(0)
    assert latest(tmp_path)["config"]["train"]["channels_last"] is False


def test_the_averaged_generator_has_statistics_of_its_own(tmp_path):
    options = ["model.args.norm=true", "optim.generator.lr=0.2", "ema.rampup=null", "ema.half_life_images=100"]
    start(tmp_path, *options, "train.steps=10").expect(0)
    generator = gan_ddp.load_generator(tmp_path, trust_code=True)
    features = generator.layers[:2](torch.randn(4096, 6, generator=torch.Generator()))
    assert torch.allclose(generator.layers[2].running_var, features.var((0, 2, 3)), rtol=0.15)
    assert not torch.allclose(latest(tmp_path)["generator"]["layers.2.running_var"], features.var((0, 2, 3)), rtol=0.15)


def test_a_collapsed_generator_is_reported_on_the_console_and_in_tensorboard(tmp_path):
    options = ["model.name=toys:build_collapsed", "train.steps=500", "train.batch_size=2", "data.args.count=128"]
    output = start(tmp_path, *options, "optim.generator.lr=0", "optim.discriminator.lr=0.02").expect(0)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    texts = b" ".join(event.tensor_proto.string_val[0] for event in board.Tensors("warnings/text_summary")).decode()
    for warning in ("may have collapsed", "has won outright"):
        assert warning in output
        assert warning in texts


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("data.source=no/such/folder", "no/such/folder"),
        ("model.name=dcgn", "Did you mean 'dcgan'?"),
        ("model.name=nowhere:build", "Cannot import"),
        ("model.args.nrom=true", "Unknown key 'model.args.nrom'. Did you mean 'norm'?"),
        ("model.args.noise=loud", "'model.args.noise' is 'loud'"),
        ("model.name=dcgan", "data.resolution=12 or 16"),
        ("model.name=dcgan data.resolution=16 model.args.width=0", "greater than 0"),
        ("data.source=builtin:fashion data.resolution=16", "shape (1, 8, 8), but the data's are (1, 16, 16)"),
        ("optim.generator.beta=0.5", "Did you mean 'betas'?"),
        ("optim.generator.betas=[0.5,2]", "not a valid adam optimizer"),
        ("loss.regularizers.r3.gamma=1", "Unknown regulariser 'r3'"),
        ("loss.regularizers.r1.gamma=-1", "'loss.regularizers.r1.gamma' is -1"),
        ("model.name=dcgan data.source=builtin:fashion data.resolution=16 loss.name=wasserstein", "slope is bounded"),
        ("schedule.name=cosine schedule.patience=3", "Unknown key 'schedule.patience'"),
        ("strategy.url=redis://127.0.0.1", "Unknown key 'strategy.url'"),
        ("model.name=toys:build_with_stock_sync_norm", "plain batch norm"),
        ("eval.patience=2", "needs evaluation"),
        ("--confg dcgan", "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(tmp_path, capsys, mistake, message):
    assert main(["train", *TOY, f"run.dir={tmp_path / 'run'}", *mistake.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_print_config_and_models(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["train", "--config", "dcgan", "train.steps=123", "--print-config"]) == 0
    assert "  steps: 123\n" in capsys.readouterr().out
    assert main(["models"]) == 0
    listing = capsys.readouterr().out
    assert all(name in listing for name in [*list_models(), "4,276,739"])
    for recipe in list_recipes():  # A sentence of its own, and not the start of a longer comment.
        assert re.search(rf"^ {recipe} +[A-Z].{{20,78}}\. *$", listing.partition("What it is for")[2], re.MULTILINE)
    assert re.search("few_photos +New images like your own", listing)
    assert main(["trian"]) == 2
    assert "Did you mean 'train'?" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_says_once_that_it_is_waiting_for_its_data(tmp_path, capsys, monkeypatch):
    class Slow(toys.Stripes):
        def __getitem__(self, index):
            clock.append(10.0)
            return super().__getitem__(index)

    clock = []  # Reading takes time only on the feed's own clock.
    monkeypatch.setattr("gan_ddp.training.feed.time", SimpleNamespace(monotonic=lambda: sum(clock)))
    for name, data, count in [("slow", Slow(), 1), ("quick", toys.Stripes(), 0)]:
        gan_ddp.train(gan_ddp.load_config(None, [*TOY, "train.steps=40", f"run.dir={tmp_path / name}"]), data=data)
        assert capsys.readouterr().err.count("waiting for its data") == count
