"""Every recipe, narrowed, on the built-in data."""

import pytest
from launching import assert_identical, latest, metrics, start, train
from toys import sabotage

from gan_ddp.config.loading import list_recipes

SMALL = ["model.args.width=8", "data.resolution=16", "train.batch_size=8", "train.micro_batch_size=2"]
SHORT = ["train.steps=4", "train.device=cpu", "train.threads=1", "eval.every=0"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("recipe", list_recipes())
def test_trains_on_two_ranks_with_accumulation_and_resumes_exactly(tmp_path, recipe, precision):
    base = ["--config", recipe, *SMALL, *SHORT, f"train.precision={precision}"]
    base += [sabotage("SIGTERM", 2, once=tmp_path / "stopped")]
    base += ["loss.regularizers.r1.every=3"] if recipe == "stylegan2_ada" else []
    assert "Stopped and saved at step 2" in start(tmp_path / "broken", ranks=2, base=base).expect(0)
    assert_identical(train(tmp_path / "broken", ranks=2, base=base), train(tmp_path / "whole", ranks=2, base=base))
    assert latest(tmp_path / "whole")["step"] == 4
    assert metrics(tmp_path / "whole")[-1]["skipped_updates"] == 0
