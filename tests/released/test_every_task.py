"""What release 0.2.0 (commit 8ed22b8) stored for every task, as `scripts/record_release.py` recorded it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from launching import assert_same_weights, latest
from PIL import Image

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.data.history import History

pytestmark = pytest.mark.slow

TASKS = ["generate", "translate", "cycle", "upscale", "autoencode", "inpainting"]


@pytest.fixture(autouse=True)
def _release(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("by", ["command", "file"])
def test_its_run_goes_on_as_it_would_have(task, by, capsys):
    command = json.loads(Path("commands.json").read_text())[task].split()
    command = command if by == "command" else ["--config", f"{task}/run/config.yaml"]
    for steps in (3, 4) if task in ("generate", "inpainting") else (4,):  # The others' schedules follow train.steps.
        assert main(["train", *command, f"train.steps={steps}", f"run.dir={task}/run"]) == 0
    assert set(re.findall(r"changed ([\w.]+)", capsys.readouterr().err)) == {"train.steps"}
    expected = torch.load(f"{task}/weights-at-step-4.pt")
    assert_same_weights(latest(Path(task, "run")), expected, 1e-5, nets=expected)


@pytest.mark.parametrize("task", TASKS[:-1])
@pytest.mark.parametrize("model", ["run", "model.safetensors"])
def test_its_models_give_the_same_picture(task, model):
    command = (
        ["sample", f"{task}/{model}", "--seeds", "5"]
        if task == "generate"
        else ["apply", f"{task}/{model}", "maps/a/0.png"]
    )
    assert main([*command, "--out", "now"]) == 0
    now, then = (np.asarray(Image.open(next(Path(name).glob("*.png"))), int) for name in ("now", f"{task}/picture"))
    assert abs(now - then).max() <= 1


def test_its_prepared_data_holds_what_its_photos_do(capsys):
    prepared, photos = (gan_ddp.load_dataset(source, 16) for source in ("prepared", "photos"))
    assert capsys.readouterr().err.count("a/broken.png") == 2
    assert (prepared.fingerprint, prepared.class_names) == (photos.fingerprint, ["a", "b"])
    assert prepared.files() == photos.files()
    assert abs(prepared.fetch(range(12))[0].int() - photos.fetch(range(12))[0].int()).max() <= 1
    assert gan_ddp.load_dataset("prepared", 8, channels=1)[11][1] == 1


def test_its_examples_run_unchanged():
    Path("examples/__init__.py").touch()  # Or today's would be found too.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    script = """
import runpy, sys
from gan_ddp.cli.main import main
assert main("apply inpainting/run maps/a/0.png --out square --trust-code --tile 16".split()) == 0
sys.argv[1:] = ["train.steps=2", "train.device=cpu", "eval.every=0"]
for example in ("from_python", "gaussians"):
    runpy.run_module(f"examples.{example}", run_name="__main__")
own = "loss.name=examples.own_parts:SmoothedLabels loss.regularizers.drift.name=examples.own_parts:Drift"
assert main(["train", *own.split(), "model.args.width=2", "run.dir=own", *sys.argv[1:]]) == 0
"""
    Image.open("maps/a/0.png").resize((16, 16)).save("maps/a/0.png")  # That example takes only squares.
    finished = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("of 25 modes") == 2 and Image.open("square/0.png").size == (16, 16)


@pytest.mark.parametrize("task", ["upscale", "autoencode"])
def test_its_run_is_never_scored_on_what_it_trained_on(task, capsys):
    def scored(model):
        assert main(["evaluate", f"{task}/{model}", "--data", "photos", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["held_out"], report["real_samples"]

    assert scored("run") == scored("model.safetensors") == (True, 2)  # One image counts twice.
    for number in range(3):
        Image.effect_noise((24, 20), 30 + number).save(f"photos/new{number}.png")
    assert scored("run") == (True, 4) and scored("model.safetensors") == (False, 15)
    command = json.loads(Path("commands.json").read_text())[task].split()
    assert main(["train", *command, "train.steps=3", f"run.dir={task}/run", "run.changed_data=continue"]) == 0
    history = History.of(latest(Path(task, "run"))["data"]["history"])
    assert len(history.trained) + len(history.held_out) == 15 and len(history.trained) >= 11


def test_its_run_on_deep_images_says_that_they_have_changed_and_can_go_on(capsys):
    command = ["train", "--config", "deep/run/config.yaml", "train.steps=3"]
    assert main(command) == 2 and "the files are the same" in capsys.readouterr().err
    assert main([*command, "run.changed_data=continue"]) == 0
    assert main(["sample", "deep/run", "--seeds", "5", "--out", "now"]) == 0
    assert 7000 <= imagecodecs.imread("now/seed-000005.png").mean() <= 7900
