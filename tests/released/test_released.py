"""What release 0.1.0 (commit e7b8a79) stored, and its examples, copied here as they were.

Its run is `stylegan2_ada` in float64 on its prepared data, stopped at step 3. `weights-at-step-7.pt` is where that
release itself took it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import assert_same_weights, metrics, train
from PIL import Image

from gan_ddp.cli.main import main
from gan_ddp.moved import NEW_HOMES


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(Path(__file__).parent / "0.1.0", tmp_path / "release")


@pytest.mark.parametrize("replay", [False, True])
def test_its_run_goes_on_as_it_would_have(release, replay):
    before = metrics(release / "run")
    options = [f"data.source={release / 'prepared'}", "train.steps=7", f"train.replay={replay}"]
    resumed = train(release / "run", *options, base=["--config", str(release / "run" / "config.yaml")])
    expected = torch.load(release / "weights-at-step-7.pt")
    assert_same_weights(resumed, expected, 1e-5, nets=expected)  # Processors differ in the last bits of a draw.
    assert metrics(release / "run")[: len(before)] == before
    assert [line["step"] for line in metrics(release / "run")] == [2, 3, 4, 6, 7]


@pytest.mark.parametrize("model", ["run", "generator.safetensors"])
def test_its_models_give_the_same_image(release, model):
    assert main(["sample", str(release / model), "--seeds", "5", "--out", str(release / "now")]) == 0
    now, then = (np.asarray(Image.open(release / name / "seed-000005.png"), int) for name in ("now", "sample"))
    assert abs(now - then).max() <= 1


def test_its_examples_run_unchanged(release):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        options = ["train.steps=2", "train.device=cpu"]
        command = [sys.executable, "-m", *arguments, *options]
        finished = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    (release / "examples" / "__init__.py").touch()  # Or today's would be found too.
    assert run("examples.gaussians").count("of 25 modes") == 2
    usage = (release / "examples" / "own_parts.py").read_text().partition("train.py")[2].partition('"""')[0]
    run(
        "gan_ddp", "train", *shlex.split(usage.replace("\\\n", "")), "model.args.width=2", "eval.every=0", "run.dir=own"
    )
    assert json.loads((release / "own" / "metrics.jsonl").read_text())["penalty/drift"] > 0


def test_its_module_names_still_import():
    for old, new in NEW_HOMES.items():
        assert import_module(f"gan_ddp.{old}") is import_module(f"gan_ddp.{new}")


def test_its_spellings_in_a_regulariser_still_work():
    import gan_ddp

    class Steepness(torch.nn.Module):
        slopes = ("real",)

        def forward(self, scene):
            return scene.slope("real").square().sum()

    D = torch.nn.Linear(3, 1)
    operation = gan_ddp.DiscriminatorOperation(torch.nn.Identity(), D, None, {"it": Steepness()})
    torch.testing.assert_close(operation(gan_ddp.Batch(*torch.ones(2, 1, 3))).loss, D.weight.square().sum())
