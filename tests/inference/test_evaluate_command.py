import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from saved_models import PETS, command, save_run

from gan_ddp.storage.runs.checkpoint_file import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.slow

METRICS = {"frechet_distance", "kid", "precision", "recall", "density", "coverage", "sliced_wasserstein"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs, and two folders of samples from the first."""
    folder = tmp_path_factory.mktemp("evaluate")
    save_run(folder / "run", classes=PETS, latent_dim=4)
    save_run(folder / "other", classes=PETS, latent_dim=4, step=11)
    for name, seeds in {"real": "0-119", "fake": "200-289", "one": "0"}.items():
        command("sample", folder / "run", "--seeds", seeds, "--out", folder / name)
    return folder


@pytest.fixture
def evaluate(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GAN_DDP_CACHE", str(folder / "cache"))

    def evaluate(words):
        capsys.readouterr()
        assert command("evaluate", *words.split(), "--json") == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


def test_a_model_scores_best_against_its_own_images_and_the_result_says_how(evaluate):
    own, other = (evaluate(f"{run} --data real --samples 150") for run in ("run", "other"))
    assert own["frechet_distance"] < other["frechet_distance"] / 5
    assert own["coverage"] > 0.8 > other["coverage"]
    assert {key: value for key, value in own.items() if key not in METRICS} == {
        "step": 10,
        "extractor": "pixels",
        "extractor_weights": None,
        "resizing": "area average to at most 16x16",
        "item_shape": [3, 16, 16],
        "real_samples": 120,
        "generated_samples": 150,
    }


def test_a_folder_is_measured_at_its_own_size_with_each_image_once(evaluate):
    result = evaluate("fake --data real --real-samples 100")
    assert (result["item_shape"], result["real_samples"], result["generated_samples"]) == ([3, 16, 16], 100, 90)
    assert evaluate("fake --data real --resolution 8")["item_shape"] == [3, 8, 8]
    itself = evaluate("real --data real")
    assert itself["frechet_distance"] < 1e-3 * result["frechet_distance"]
    assert (itself["precision"], itself["recall"], itself["sliced_wasserstein"]) == (1, 1, 0)


def test_stacks_of_images_are_measured_at_the_size_that_both_state(evaluate, tmp_path, capsys):
    def noise(*shape):
        return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)

    np.save(tmp_path / "a.npy", noise(20, 12, 20, 3))
    np.savez(tmp_path / "b.npz", mine=noise(30, 3, 12, 20), other=noise(30, 3, 16, 16))
    words = f"{tmp_path}/a.npy --data {tmp_path}/b.npz --arg image_key="
    assert evaluate(f"{words}mine")["item_shape"] == [3, 12, 20]
    (tmp_path / "samples").mkdir()
    for seed in range(2):
        Image.fromarray(noise(12, 20, 3) + seed).save(tmp_path / f"samples/seed-{seed:06d}.png")
    assert evaluate(f"{tmp_path}/samples --data real")["item_shape"] == [3, 12, 20]
    assert command("evaluate", *f"{words}other".split()) == 2
    assert "of 12x20, and" in capsys.readouterr().err


def test_counts_that_are_only_upper_bounds_may_be_of_any_size(evaluate):
    huge = 10**30
    result = evaluate(f"fake --data real --samples {huge} --real-samples {huge} --batch-size {huge}")
    assert (result["generated_samples"], result["real_samples"]) == (90, 120)


def test_the_plain_report_names_every_metric(evaluate, capsys):
    assert command("evaluate", "fake", "--data", "real") == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines() if "is better" in line} == METRICS


def test_data_that_is_not_images_is_scored(evaluate, tmp_path):
    save_run(tmp_path, "saved_models:point_nets")
    result = evaluate(f"{tmp_path} --trust-code --data saved_models:point_data --samples 100")
    assert result["item_shape"] == [2]
    assert 0 < result["recall"] < 1


def test_two_ranks_print_one_object_equal_to_one_processes(evaluate):
    words = "run --data real --samples 151"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "gan_ddp"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    job = subprocess.run(
        [*launcher, "evaluate", *words.split(), "--json"], capture_output=True, text=True, timeout=240, env=environment
    )
    assert job.returncode == 0, job.stderr
    shared, alone = json.loads(job.stdout), evaluate(words)
    assert [shared[name] for name in METRICS] == pytest.approx([alone[name] for name in METRICS], rel=1e-5)
    assert job.stderr.count("The sample size is small") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere --data real", "no model or folder of images at 'nowhere'"),
        ("nowhere.pt --data real", "no model at 'nowhere.pt'"),
        ("run --data nowhere", "nowhere"),
        ("run --data real --samples 1", "from 2 up"),
        ("run --data real --samples 1000000000000", "limit is 1,000,000"),
        ("run --data real --resolution 64", "its own resolution, 16"),
        ("run --data real --features pixel", "Did you mean 'pixels'"),
        ("run --data saved_models:point_data", "of the same kind"),
        ("builtin:fashion --data real", "Pass --resolution"),
        ("one --data real", "holds one image"),
    ],
)
def test_a_mistake_in_evaluate_gets_a_message(words, message, evaluate, capsys):
    assert command("evaluate", *words.split()) == 2
    assert message in capsys.readouterr().err


def test_a_generator_of_nans_gets_no_score(evaluate, folder, tmp_path, capsys):
    state = read_checkpoint(folder / "run/checkpoints/step-00000010.pt")
    state["generator_ema"]["project.weight"].fill_(torch.nan)
    write_checkpoint(tmp_path / "broken.pt", state)
    assert command("evaluate", tmp_path / "broken.pt", "--data", "real", "--samples", "10", "--json") == 2
    assert capsys.readouterr().out == ""
