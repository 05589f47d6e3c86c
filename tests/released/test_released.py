"""What release 0.1.0 (commit e7b8a79) stored, and its examples, copied here as they were.

Its run is `stylegan2_ada` in float64 on its prepared data, stopped at step 3. `weights-at-step-7.pt` is where that
release itself took it. `recipes/` has a checkpoint at step 2 of each of `COMMANDS`, and that release's D at step 4.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import assert_same_weights, latest, metrics, start, train
from PIL import Image

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.distributed.group import Group
from gan_ddp.storage.loading import read_model
from gan_ddp.training.resolving import resolve

pytestmark = pytest.mark.slow

COMMON = (
    "data.source=toys:Stripes train.batch_size=4 train.precision=fp64 train.device=cpu train.threads=1 eval.every=0"
)
COMMANDS = {
    "quickstart": "model.args.width=2 data.resolution=16",
    "r3gan": "--config r3gan model.args.width=2 model.args.blocks=1 model.args.latent_dim=4 data.resolution=64",
    "biggan": "--config biggan model.args.width=1 model.args.chunk_dim=1 model.args.embedding_dim=1 data.resolution=64 "
    "train.d_steps=1 optim.generator.name=sgd optim.discriminator.name=sgd loss.regularizers.lecam.decay=0.5",
}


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


@pytest.mark.parametrize("recipe", COMMANDS)
def test_the_same_command_resumes_with_the_recipe_and_nets_of_its_time(release, recipe):
    command, run = f"{COMMANDS[recipe]} {COMMON}".split(), release / recipe
    (run / "checkpoints").mkdir(parents=True)
    shutil.copy(release / "recipes" / f"{recipe}.pt", run / "checkpoints" / "step-00000002.pt")
    stored = read_model(run)
    stored.description.build(False, "discriminator").load_state_dict(stored.discriminator)
    for steps in (3, 4) if recipe == "quickstart" else (4,):  # A second launch finds a checkpoint of today's.
        output = start(run, f"train.steps={steps}", base=command).expect(0)
        assert set(re.findall(r"changed ([\w.]+)", output)) <= {"train.steps", "run.dir"}
    expected = torch.load(release / "recipes" / "discriminators-at-step-4.pt")[recipe]
    torch.testing.assert_close(latest(run)["discriminator"], expected, rtol=1e-5, atol=1e-5)


def test_its_stylegan2_run_resumes_by_the_recipes_name_and_fine_tunes_by_todays(release):
    resumed = resolve(gan_ddp.load_config("stylegan2_ada", [f"run.dir={release / 'run'}"]), Group())
    assert resumed.loss.regularizers["path_length"].arguments == {"weight": 2}
    tuning = resolve(gan_ddp.load_config(None, [f"run.init_from={release / 'generator.safetensors'}"]), Group())
    assert (tuning.model.args["latent_dim"], tuning.data.resolution, tuning.ema.rampup) == (4, 16, None)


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
