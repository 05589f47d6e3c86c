"""Every recipe, narrowed."""

import pytest
from launching import assert_identical, kill_and_resume, metrics, narrowed, start, train

from gan_ddp.config.loading import list_recipes

SHORT = ["train.steps=4", "train.device=cpu", "train.threads=1", "eval.every=0"]
# These two are dcgan and stylegan3_r, with other numbers.
RECIPES = [recipe for recipe in list_recipes() if recipe not in ("quickstart", "stylegan3_t")]


@pytest.mark.parametrize("recipe", RECIPES)
def test_replayed_on_one_rank_it_equals_eager_bit_for_bit(tmp_path, recipe):
    base = ["--config", recipe, *narrowed(recipe), *SHORT, "train.precision=bf16"]
    assert "Updates are replayed" in start(tmp_path / "replayed", "train.replay=true", base=base).expect(0)
    assert_identical(train(tmp_path / "replayed", base=base), train(tmp_path / "eager", base=base))
    assert metrics(tmp_path / "eager")[-1]["skipped_updates"] == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_on_two_ranks_with_accumulation_a_killed_replayed_run_ends_as_an_unbroken_eager_one(tmp_path, recipe):
    options = [*narrowed(recipe), *SHORT, "train={precision: fp32, batch_size: 8, micro_batch_size: 2}"]
    whole = train(tmp_path / "whole", ranks=2, base=["--config", recipe, *options])
    assert_identical(kill_and_resume(tmp_path / "broken", *options, "train.replay=true", ranks=2, recipe=recipe), whole)
    assert whole["step"] == 4
    assert metrics(tmp_path / "whole")[-1]["skipped_updates"] == 0
