"""Every recipe, narrowed."""

import numpy as np
import pytest
from launching import (
    VOCODERS,
    assert_identical,
    distinct_recipes,
    kill_and_resume,
    latest,
    metrics,
    narrowed,
    start,
    train,
)
from PIL import Image

from gan_ddp.cli.main import main
from gan_ddp.config.loading import list_recipes
from gan_ddp.evaluation import calibration
from gan_ddp.training.callbacks import previews

pytestmark = pytest.mark.slow

SHORT = ["train.steps=4", "train.device=cpu", "train.threads=1", "eval.every=0"]
RECIPES = distinct_recipes()
ACCUMULATING = ("dcgan", "stylegan2_ada", "cyclegan")  # It doubles the time to trace.


@pytest.mark.parametrize("recipe", RECIPES)
def test_replayed_on_one_rank_it_equals_eager_bit_for_bit(tmp_path, recipe):
    precision = "fp32" if recipe == "few_photos" else "bf16"  # Most CPUs would take half a minute over its backbone.
    base = ["--config", recipe, *narrowed(recipe), *SHORT, f"train.precision={precision}"]
    assert "Updates are replayed" in start(tmp_path / "replayed", "train.replay=true", base=base).expect(0)
    assert_identical(latest(tmp_path / "replayed"), train(tmp_path / "eager", base=base))
    assert metrics(tmp_path / "eager")[-1]["skipped_updates"] == 0


# These two have this test beside their conditions and their Fréchet loss.
@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe not in ("sngan", "few_photos")])
def test_on_two_ranks_a_killed_run_resumes_replayed_and_ends_as_an_unbroken_eager_one(tmp_path, recipe):
    options = [*narrowed(recipe), *SHORT, "train.precision=fp32"]
    options.append("data.resolution=[16,24]")  # The test above is on squares.
    if recipe in ACCUMULATING:
        options.append("train={batch_size: 8, micro_batch_size: 2}")
    whole = train(tmp_path / "whole", ranks=2, base=["--config", recipe, *options])
    resumed = kill_and_resume(tmp_path / "broken", *options, then=["train.replay=true"], ranks=2, recipe=recipe)
    assert_identical(resumed, whole)
    assert whole["step"] == 4
    assert metrics(tmp_path / "whole")[-1]["skipped_updates"] == 0


@pytest.mark.parametrize("recipe", [recipe for recipe in list_recipes() if recipe not in VOCODERS])
def test_it_trains_and_samples_at_48_by_80(tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(previews, "_GRID_SIDE", 1)  # Or these two would cost more than the training.
    monkeypatch.setattr(calibration, "_MOST_SAMPLES", 2)
    photos, run, out = (tmp_path / name for name in ("photos", "run", "out"))
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 48, 80, 3), dtype=np.uint8)):
        (photos / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(photos / "ab"[number % 2] / f"{number}.png")
    options = [each.replace("builtin:fashion", str(photos)) for each in narrowed(recipe)]
    options += [*SHORT, "train={steps: 2, batch_size: 2, precision: fp32}", f"data.source={photos}", f"run.dir={run}"]
    assert main(["train", "--config", recipe, *options, "data.resolution=[48,80]"]) == 0
    assert metrics(run)[-1]["skipped_updates"] == 0
    assert latest(run)["data"]["item_shape"] == [3, 48, 80]

    task = latest(run)["config"]["task"]
    use = ["sample", run, "--seeds", 0] if task["name"] == "generate" else ["apply", run, photos / "a/0.png"]
    assert main([*map(str, use), "--out", str(out)]) == 0
    (picture,) = (np.asarray(Image.open(path)) for path in out.glob("*.png"))
    assert picture.shape == (48 * task.get("scale", 1), 80 * task.get("scale", 1), 3)
